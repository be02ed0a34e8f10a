"""MediaPipe's custom operators. Their options are the bytes of a C structure."""

from __future__ import annotations

import struct

from dunnock.formats.tflite.converters.registry import CUSTOMS, converts
from dunnock.formats.tflite.node import Node
from dunnock.ir import dims
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import FLOAT32, INT64
from dunnock.ir.values import Value, apply, cast, constant, where
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.transposed_convolution import transposed_conv
from dunnock.ops.functions.window_positions import window_positions
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import along, reshape, transpose, unsqueeze
from dunnock.ops.primitives.pooling import Pool
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.primitives.sources import Iota
from dunnock.ops.window import Window, WindowAxis, padded_same, tap_count

_SAME, _VALID = 1, 2
_INDEX_MARGIN = 0.1
"""MediaPipe adds it to each index, so that one that has passed through float16 is still truncated rightly."""


def _options(node: Node, count: int) -> tuple[bool, tuple[int, ...]]:
    """Whether the padding is SAME, and the `count` sizes after it. Each width comes before its height."""
    if len(node.custom_options) < 4 * (count + 1):
        raise invalid("its options are damaged")
    padding, *sizes = struct.unpack_from(f"<{count + 1}i", node.custom_options)
    if padding not in (_SAME, _VALID) or min(sizes[:4]) < 1:
        raise invalid("its options are damaged")
    return padding == _SAME, tuple(sizes)


@converts("Convolution2DTransposeBias", table=CUSTOMS)
def _transposed_convolution(node: Node) -> Value:
    x, weights, (is_same, strides) = node.floating(rank=4), node.weights(1, rank=4), _options(node, 2)
    if not dims.is_static(weights.shape):
        raise invalid(f"its weights must have fixed extents, but are {weights.type}")
    window = tuple(map(WindowAxis, dims.Sizes({}).shape(weights.shape[1:3]), strides[::-1]))
    lengths = [
        n * axis.stride if is_same else (n - 1) * axis.stride + axis.size for n, axis in zip(x.shape[1:], window)
    ]
    window = tuple(map(padded_same, window, lengths)) if is_same else window
    bias = expect_shape(node.floating(2), weights.shape[:1], "bias")
    return transposed_conv(x, transpose(weights, (3, 0, 1, 2)), window, lengths) + bias


def _pool_window(node: Node) -> tuple[bool, Window]:
    is_same, (stride_x, stride_y, width, height, activation) = _options(node, 5)
    if activation:
        raise unsupported("a fused activation here")
    return is_same, (WindowAxis(height, stride_y), WindowAxis(width, stride_x))


@converts("MaxPoolingWithArgmax2D", table=CUSTOMS)
def _max_pool_with_argmax(node: Node) -> list[Value]:
    """An index counts through its window, and is that of the first peak."""
    x, (is_same, window) = node.floating(rank=4), _pool_window(node)
    window = tuple(map(padded_same, window, x.shape[1:3])) if is_same else window
    peaks, taps = Pool("maximum", window)(x), tap_count(window)
    positions = reshape(window_positions(window, x.shape[1:3]), (taps, *peaks.shape[1:3]))
    seen = Take(1)(reshape(x, (x.shape[0], x.shape[1] * x.shape[2], x.shape[3])), positions)
    is_peak = apply("and", apply("equal", seen, unsqueeze(peaks, [1])), unsqueeze(positions, [3]) > -1)
    first = reduce("minimum", where(is_peak, along(Iota(taps)(), 1, 5), constant(taps - 1, INT64)), [1])
    return [peaks, cast(reshape(first, peaks.shape), FLOAT32) + _INDEX_MARGIN]


@converts("MaxUnpooling2D", table=CUSTOMS)
def _max_unpooling(node: Node) -> Value:
    x, (_, window) = node.floating(rank=4), _pool_window(node)
    if any(axis.size != axis.stride for axis in window):
        raise unsupported("a stride that differs from the window's size")
    (batch, rows, columns, channels), (height, width) = x.shape, (axis.size for axis in window)
    indices = cast(expect_shape(node.floating(1), x.shape, "indices"), INT64)
    places = reshape(Iota(height * width)(), (height, 1, width, 1))
    spread = where(apply("equal", unsqueeze(indices, [2, 4]), places), unsqueeze(x, [2, 4]), 0)
    return reshape(spread, (batch, rows * height, columns * width, channels))
