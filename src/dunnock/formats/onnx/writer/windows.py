"""Convolution and pooling in ONNX's layout, between transposes that later cancel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from dunnock.formats.onnx.writer.standard import standard
from dunnock.ir import dims
from dunnock.ir.types import FLOAT32, FLOAT64, INT8, INT16, INT32, UINT8, TensorType
from dunnock.ir.values import Elementwise, Value, apply, cast, constant
from dunnock.ops.composites.integer_gemm import SIGN_SHIFT, flip_sign
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import move_axis, narrow, pad, reshape, transpose
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.reduction import identity_of
from dunnock.ops.window import Window, WindowAxis, border, tap_count

_MOST_POOLED_AXES = 3


def _is_same_upper(axis: WindowAxis, extent: dims.Dim) -> bool:
    total = dims.maximum((dims.ceil_div(extent, axis.stride) - 1) * axis.stride + axis.span - extent, 0)
    is_plain = axis.dilation == 1 and axis.size >= axis.stride  # ONNX Runtime's auto_pad knows no others.
    return is_plain and (axis.before, axis.after) == (total // 2, total - total // 2)


def _attributes(window: Window, x: Value) -> dict[str, Any] | None:
    """None where the padding follows the input's size in a way that no attribute can say."""
    attributes: dict[str, Any] = {
        "kernel_shape": tuple(axis.size for axis in window),
        "strides": tuple(axis.stride for axis in window),
    }
    if any(axis.dilation > 1 for axis in window):
        attributes["dilations"] = tuple(axis.dilation for axis in window)
    pads = (*(axis.before for axis in window), *(axis.after for axis in window))
    if dims.is_static(pads):
        return attributes | {"pads": pads}
    return attributes | {"auto_pad": "SAME_UPPER"} if all(map(_is_same_upper, window, x.shape[1:])) else None


def _channels_first(operator: str, result: TensorType, x: Value, *others: Value, **attributes: Any) -> Value:
    batch, *space, channels = result.shape
    planes = standard(
        operator, result.with_shape((batch, channels, *space)), move_axis(x, -1, 1), *others, **attributes
    )
    return move_axis(planes, 1, -1)


def _padded(x: Value, window: Window, fill: Any) -> Value:
    amounts = border(window)
    return pad(x, amounts.before, amounts.after, fill)


def _under(x: Value, place: int, axis: WindowAxis, tap: int) -> Value:
    """What lies under one tap of the window, along one axis of the padded `x`."""
    return narrow(x, place, tap * axis.dilation, axis.unpadded().positions(x.shape[place]), axis.stride)


def convolution(conv: Conv, node: Value, x: Value, weights: Value, *others: Value) -> Value:
    """`others` are a float convolution's bias, or an integer one's zero points."""
    is_float = x.dtype.kind == "f"
    attributes = _attributes(conv.window, x)
    if attributes is None:
        x = _padded(x, conv.window, 0 if is_float else others[0])
        attributes = _attributes(tuple(axis.unpadded() for axis in conv.window), x) or {}
    filters = transpose(weights, [x.rank - 1, x.rank - 2, *range(x.rank - 2)])
    operator = "Conv" if is_float else "ConvInteger"
    return _channels_first(operator, node.type, x, filters, *others, group=conv.groups, **attributes)


def _byte_convolution(conv: Conv, node: Value, x: Value, weights: Value) -> Value:
    """With unsigned weights: ONNX Runtime's products of those never saturate, and older releases have no others."""
    zero_point = constant(conv.zero_point, UINT8)
    if weights.dtype == INT8:
        return convolution(conv, node, x, flip_sign(weights), zero_point, constant(SIGN_SHIFT, UINT8))
    assert weights.dtype == INT16
    low = cast(weights, UINT8)
    high = cast((cast(weights, INT32) - cast(low, INT32)) / 256, INT8)
    return conv(x, high) * 256 + convolution(conv, node, x, low, zero_point)


def _products_by_tap(conv: Conv, node: Value, x: Value, weights: Value) -> Iterator[Value]:
    """For float64, which ONNX Runtime cannot convolve."""
    padded, (depth, filters) = _padded(x, conv.window, 0), weights.shape[-2:]
    for taps in itertools.product(*(range(axis.size) for axis in conv.window)):
        rows, columns = padded, weights
        for place, (axis, tap) in enumerate(zip(conv.window, taps)):
            rows, columns = _under(rows, place + 1, axis, tap), narrow(columns, place, tap, 1)
        rows = reshape(rows, (dims.product(node.shape[:-1]), conv.groups, depth))
        columns = reshape(columns, (depth, conv.groups, filters // conv.groups))
        yield reshape(move_axis(MatMul()(move_axis(rows, 1, 0), move_axis(columns, 1, 0)), 0, 1), node.shape)


def _pool_attributes(window: Window, x: Value) -> dict[str, Any] | None:
    """None too where a window could lie wholly in the padding, which ONNX Runtime refuses or gets wrong."""
    attributes = _attributes(window, x)
    if attributes is None or len(window) > _MOST_POOLED_AXES or "auto_pad" in attributes:
        return attributes if len(window) <= _MOST_POOLED_AXES else None
    fits = all(
        dims.at_least(axis.size - 1, dims.maximum(axis.before, axis.after))
        if axis.dilation == 1
        else not axis.is_padded
        for axis in window
    )
    return attributes if fits else None


def _average_attributes(window: Window, x: Value) -> dict[str, Any] | None:
    attributes = _pool_attributes(window, x)
    return None if attributes is None or "dilations" in attributes or x.dtype != FLOAT32 else attributes


def _pool(pool: Pool, node: Value, x: Value) -> Value:
    if pool.function == "maximum" and (x.dtype.kind == "f" or x.dtype.itemsize == 1):
        if (attributes := _pool_attributes(pool.window, x)) is not None:
            return _channels_first("MaxPool", node.type, x, **attributes)
    elif pool.function == "add" and (attributes := _average_attributes(pool.window, x)) is not None:
        means = _channels_first("AveragePool", node.type, x, count_include_pad=1, **attributes)
        return means * tap_count(pool.window)
    x = _padded(x, pool.window, identity_of(pool.function, x.dtype))
    for place, axis in enumerate(pool.window, 1):
        parts = [_under(x, place, axis, tap) for tap in range(axis.size)]
        x = functools.reduce(lambda a, b: apply(pool.function, a, b), parts)
    return x


def _average_pool(pool: AveragePool, node: Value, x: Value) -> Value:
    counts_padding = any(amounts != (0, 0) for amounts in pool.counted)
    attributes = _average_attributes(pool.window, x)
    if attributes is None or (counts_padding and pool.counted != tuple((a.before, a.after) for a in pool.window)):
        return pool.decompose(x)
    return _channels_first("AveragePool", node.type, x, count_include_pad=int(counts_padding), **attributes)


def write_window(node: Value) -> Value | None:
    match op := node.op:
        case Conv() if node.dtype == FLOAT64:
            return functools.reduce(Elementwise("add"), _products_by_tap(op, node, *node.inputs))
        case Conv():
            return (convolution if node.dtype.kind == "f" else _byte_convolution)(op, node, *node.inputs)
        case Pool():
            return _pool(op, node, *node.inputs)
        case AveragePool():
            return _average_pool(op, node, *node.inputs)
    return None
