"""Pooling."""

from __future__ import annotations

import math
from dataclasses import replace

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.converters.windows import auto_pad, channels_first, channels_last, per_axis, sliding_window
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.graph import Value
from dunnock.ops.base import invalid
from dunnock.ops.elementwise import apply, cast, where
from dunnock.ops.indexing import Take
from dunnock.ops.movement import along, reshape, transpose
from dunnock.ops.numerics import widened
from dunnock.ops.patches import window_positions
from dunnock.ops.pooling import AveragePool, Pool
from dunnock.ops.reduction import mean, reduce
from dunnock.ops.sources import Iota
from dunnock.ops.window import Window, WindowAxis


def _rounded_up(axis: WindowAxis, extent: Dim) -> WindowAxis:
    """Pad for one last, partial window, unless it would start beyond the input."""
    after = dims.minimum(axis.after + axis.stride - 1, axis.span - 1)
    longer = replace(axis, after=dims.maximum(axis.after, after))
    return axis if longer.positions(extent) == axis.positions(extent) else longer


def _windows(node: Node, x: Value) -> tuple[Window, Window]:
    """The window as the file pads it, and as `ceil_mode` extends it."""
    if not node.integers("kernel_shape"):
        raise invalid("its kernel_shape is empty")
    stated = sliding_window(node, per_axis(node, "kernel_shape", x.rank - 2, 1), x.shape[2:])
    rounds_up = node.flag("ceil_mode") and not auto_pad(node).startswith("SAME")
    return stated, tuple(map(_rounded_up, stated, x.shape[2:])) if rounds_up else stated


def _peak_positions(x: Value, peaks: Value, window: Window, *, column_major: bool) -> Value:
    """Where in the whole of `x` each window first has its peak. Both have their channels first."""
    space, planes, points = x.shape[2:], dims.product(x.shape[:2]), dims.product(peaks.shape[2:])
    size = dims.product(space)
    positions = reshape(window_positions(window, space), (math.prod(axis.size for axis in window), points))
    seen = Take(1)(reshape(x, (planes, size)), positions)
    is_peak = apply("equal", seen, reshape(peaks, (planes, 1, points)))
    is_peak = apply("and", apply("or", is_peak, apply("not", apply("equal", seen, seen))), positions > -1)
    first = reshape(reduce("minimum", where(is_peak, positions, size), [1]), (planes, points))
    within = first
    if column_major:
        within = Take(0)(reshape(transpose(reshape(Iota(size)(), space[::-1]), range(len(space))[::-1]), [size]), first)
    return reshape(where(first < size, along(Iota(planes)(), 0, 2) * size + within, -1), peaks.shape)


@converts("MaxPool")
def _max_pool(node: Node) -> list[Value]:
    x, column_major = node.input(min_rank=3), node.flag("storage_order")
    _, window = _windows(node, x)
    peaks = channels_first(Pool("maximum", window)(channels_last(x)))
    if not any(node.output_names[1:]):
        return [peaks]
    return [peaks, _peak_positions(x, peaks, window, column_major=column_major)]


@converts("AveragePool")
def _average_pool(node: Node) -> Value:
    x = node.floating(min_rank=3)
    stated, window = _windows(node, x)
    counted = tuple((axis.before, axis.after) if node.flag("count_include_pad") else (0, 0) for axis in stated)
    return channels_first(cast(AveragePool(window, counted)(widened(channels_last(x))), x.dtype))


@converts("LpPool", "GlobalLpPool")
def _lp_pool(node: Node) -> Value:
    x, order = node.floating(min_rank=3), node.positive("p", 2)
    powers = apply("power", apply("abs", widened(channels_last(x))), order)
    if node.operator == "LpPool":
        total = Pool("add", _windows(node, x)[1])(powers)
    else:
        total = reduce("add", powers, range(1, x.rank - 1))
    return channels_first(cast(apply("power", total, 1 / order), x.dtype))


@converts("GlobalAveragePool")
def _global_average_pool(node: Node) -> Value:
    x = channels_last(node.floating(min_rank=2))
    return channels_first(cast(mean(widened(x), range(1, x.rank - 1)), x.dtype))


@converts("GlobalMaxPool")
def _global_max_pool(node: Node) -> Value:
    x = channels_last(node.input(min_rank=2))
    return channels_first(reduce("maximum", x, range(1, x.rank - 1)))
