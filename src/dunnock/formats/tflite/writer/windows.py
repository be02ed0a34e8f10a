"""Pooling and resizing, and the padding that convolution shares."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import Any

import numpy as np
import tflite

from dunnock.formats.tflite.writer.builtin import Builtin, builtin, vector, writes
from dunnock.ir.dims import Shape
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Elementwise, Value, constant
from dunnock.ops.primitives.movement import narrow, pad, reshape, unsqueeze
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.reduction import identity_of
from dunnock.ops.window import Window, WindowAxis, border, padded_same, tap_count
from dunnock.passes.idioms import Resize

FLAT = WindowAxis(1)
"""The height of a window that slides along one axis."""


def padding_of(window: Window, space: Shape) -> int | None:
    """The code of the window's padding, if TFLite has one for it."""
    if not any(axis.is_padded for axis in window):
        return int(tflite.Padding.VALID)
    return int(tflite.Padding.SAME) if window == tuple(map(padded_same, window, space)) else None


def padded(x: Value, window: Window, fill: float = 0) -> Value:
    amounts = border(window)
    return pad(x, amounts.before, amounts.after, fill)


def unpadded(window: Window) -> Window:
    return tuple(axis.unpadded() for axis in window)


def strides(window: Window) -> dict[str, Any]:
    return {f"stride_{name}": axis.stride for name, axis in zip("dhw"[-len(window) :], window)}


def _has_kernel(window: Window, x: Value) -> bool:
    return len(window) == 2 and x.dtype == FLOAT32 and all(axis.dilation == 1 for axis in window)


def _pool_2d(name: str, node: Value, x: Value, window: Window, padding: int) -> Value:
    sizes = {"filter_height": window[0].size, "filter_width": window[1].size}
    return builtin(name, node.type, x, padding=padding, **strides(window), **sizes)


def _tap_by_tap(op: Pool, node: Value, x: Value) -> Value:
    x = padded(x, op.window, identity_of(op.function, x.dtype))
    parts = []
    for tap in itertools.product(*(range(axis.size) for axis in op.window)):
        part = x
        for place, (offset, axis) in enumerate(zip(tap, op.window), 1):
            part = narrow(part, place, offset * axis.dilation, node.shape[place], axis.stride)
        parts.append(part)
    return functools.reduce(Elementwise(op.function), parts)


@writes(Pool)
def _pool(op: Pool, node: Value, x: Value) -> Value:
    if len(op.window) == 1:
        return reshape(replace(op, window=(FLAT, *op.window))(unsqueeze(x, [1])), node.shape)
    if not _has_kernel(op.window, x):
        return _tap_by_tap(op, node, x)
    if op.function == "add":
        return AveragePool(op.window, tuple((axis.before, axis.after) for axis in op.window))(x) * tap_count(op.window)
    if (padding := padding_of(op.window, x.shape[1:])) is not None:
        return _pool_2d("MAX_POOL_2D", node, x, op.window, padding)
    wider = padded(x, op.window)
    amounts = reshape(vector([0, 0, *(n for axis in op.window for n in (axis.before, axis.after)), 0, 0]), (4, 2))
    wider = Builtin("PADV2", (), (wider.type,), pads_a_pool=True)(x, amounts, constant(-np.inf, FLOAT32))
    return _pool_2d("MAX_POOL_2D", node, wider, op.window, tflite.Padding.VALID)


@writes(AveragePool)
def _average_pool(op: AveragePool, node: Value, x: Value) -> Value | None:
    if len(op.window) == 1:
        return reshape(AveragePool((FLAT, *op.window), ((0, 0), *op.counted))(unsqueeze(x, [1])), node.shape)
    if not _has_kernel(op.window, x):
        return None
    counted = tuple(replace(axis, before=before, after=after) for axis, (before, after) in zip(op.window, op.counted))
    rest = tuple(
        replace(axis, before=axis.before - own.before, after=axis.after - own.after)
        for axis, own in zip(op.window, counted)
    )
    x = padded(x, counted)
    padding = padding_of(rest, x.shape[1:])
    return None if padding is None else _pool_2d("AVERAGE_POOL_2D", node, x, rest, padding)


@writes(Resize)
def _resize(op: Resize, node: Value, x: Value) -> Value:
    name = "RESIZE_BILINEAR" if op.is_linear else "RESIZE_NEAREST_NEIGHBOR"
    return builtin(
        name, node.type, x, vector(op.sizes), align_corners=op.aligns_corners, half_pixel_centers=bool(op.offset)
    )
