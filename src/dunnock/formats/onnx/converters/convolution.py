"""Convolution and its transpose."""

from __future__ import annotations

import itertools
import math

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.converters.windows import (
    auto_pad,
    channels_first,
    channels_last,
    per_axis,
    share_padding,
    sliding_window,
    stated_window,
)
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.graph import Value
from dunnock.ops.base import invalid, with_extent
from dunnock.ops.convolution import Conv
from dunnock.ops.movement import narrow, pad, reshape, transpose, unsqueeze
from dunnock.ops.window import Window, WindowAxis


def _operands(node: Node) -> tuple[Value, Value, tuple[int, ...]]:
    """The input, the weights and the weights' shape."""
    x, weights = node.floating(min_rank=3), node.input(1)
    shape = tuple(extent for extent in weights.shape if isinstance(extent, int) and extent > 0)
    if not len(shape) == weights.rank == x.rank:
        raise invalid(f"for the input {x.type} it needs weights of {x.rank} fixed extents, but has {weights.type}")
    if (stated := node.integers("kernel_shape", ())) and stated != shape[2:]:
        raise invalid(f"its kernel_shape is {list(stated)}, but its weights are {weights.type}")
    return x, weights, shape


def _add_bias(node: Node, result: Value) -> Value:
    bias = node.optional(2)
    if bias is None:
        return result
    if bias.shape != result.shape[-1:]:
        raise invalid(f"its bias is {bias.type}, but it has {result.shape[-1]} filters")
    return result + bias


@converts("Conv")
def _conv(node: Node) -> Value:
    x, weights, shape = _operands(node)
    conv = Conv(sliding_window(node, shape[2:], x.shape[2:]), node.positive("group", 1))
    return channels_first(_add_bias(node, conv(channels_last(x), transpose(weights, [*range(2, x.rank), 1, 0]))))


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> Value:
    """An ordinary convolution with a set of filters for each phase of the stride, whose results are interleaved.

    That multiplies none of the zeros which the textbook form puts between the input's elements.
    """
    x, weights, (channels, group_filters, *sizes) = _operands(node)
    groups, rank = node.positive("group", 1), len(sizes)
    if channels % groups:
        raise invalid(f"its {channels} channels do not divide into {groups} groups")
    window, lengths = _transposed_geometry(node, sizes, x.shape[2:])
    inner, skipped = zip(*map(_phase_axis, window, x.shape[2:], lengths))
    phases = Conv(inner, groups)(channels_last(x), _phase_weights(weights, window, groups))

    batch, *positions, _ = phases.shape
    strides = [axis.stride for axis in window]
    phases = reshape(phases, [batch, *positions, groups, *strides, group_filters])
    interleaved = itertools.chain(*((1 + index, rank + 2 + index) for index in range(rank)))
    phases = transpose(phases, [0, *interleaved, rank + 1, 2 * rank + 2])
    result = reshape(phases, [batch, *(n * stride for n, stride in zip(positions, strides)), groups * group_filters])
    for axis, (start, length) in enumerate(zip(skipped, lengths), 1):
        result = narrow(result, axis, start, length)
    return channels_first(_add_bias(node, result))


def _transposed_geometry(node: Node, sizes: list[int], space: dims.Shape) -> tuple[Window, list[Dim]]:
    """The window, whose padding is what to cut from the full result, and the result's spatial extents."""
    window, mode = stated_window(node, sizes), auto_pad(node)
    extra = per_axis(node, "output_padding", len(sizes), 0)
    full = [(extent - 1) * axis.stride + axis.span + more for axis, extent, more in zip(window, space, extra)]
    lengths: list[Dim]
    if stated := node.integers("output_shape", ()):
        if len(stated) not in (len(sizes), len(sizes) + 2):
            raise invalid(f"its output_shape must have {len(sizes)} numbers, but is {list(stated)}")
        lengths = list(stated[-len(sizes) :])
    elif mode.startswith("SAME"):
        lengths = [extent * axis.stride for axis, extent in zip(window, space)]
    else:
        return window, [length - axis.before - axis.after for axis, length in zip(window, full)]
    return tuple(share_padding(axis, whole - kept, mode) for axis, whole, kept in zip(window, full, lengths)), lengths


def _taps_per_phase(axis: WindowAxis) -> int:
    return -(-axis.span // axis.stride)


def _phase_axis(axis: WindowAxis, extent: Dim, length: Dim) -> tuple[WindowAxis, Dim]:
    """The inner window, padded no more than the kept results need, and how many interleaved results to skip."""
    taps = _taps_per_phase(axis)
    first = dims.minimum(axis.before // axis.stride, taps - 1)
    last = dims.maximum((axis.before + length - 1) // axis.stride, extent - 1)
    return WindowAxis(taps, before=taps - 1 - first, after=last - extent + 1), axis.before - first * axis.stride


def _resized(x: Value, axis: int, extent: int) -> Value:
    """Cut one axis short, or fill it up with zeros."""
    zeros = (0,) * x.rank
    grown = pad(x, zeros, with_extent(zeros, axis, dims.maximum(extent - x.shape[axis], 0)))
    return narrow(grown, axis, 0, extent)


def _phase_weights(weights: Value, window: Window, groups: int) -> Value:
    """From [channels, filters / groups, *window] to [*taps, channels / groups, groups * phases * filters / groups]."""
    channels, group_filters, *sizes = weights.shape
    weights = reshape(weights, [groups, channels // groups, group_filters, *sizes])
    places = range(3, 3 + 2 * len(window), 2)
    for place, axis in zip(places, window):
        taps, shape = _taps_per_phase(axis), weights.shape
        if axis.dilation > 1:
            spread = _resized(unsqueeze(weights, [place + 1]), place + 1, axis.dilation)
            weights = reshape(spread, with_extent(shape, place, axis.size * axis.dilation))
        weights = reshape(_resized(weights, place, taps * axis.stride), with_extent(shape, place, taps, axis.stride))
        weights = narrow(weights, place, taps - 1, taps, -1)
    weights = transpose(weights, [*places, 1, 0, *(place + 1 for place in places), 2])
    filters = groups * math.prod(axis.stride for axis in window) * group_filters
    return reshape(weights, [*weights.shape[: len(window) + 1], filters])
