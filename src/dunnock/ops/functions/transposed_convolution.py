"""Transposed convolution, channels last."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.rules import with_extent
from dunnock.ir.values import Value
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.movement import flip, narrow, reshape, resized, spaced_out, transpose
from dunnock.ops.window import Window, WindowAxis


def transposed_conv(x: Value, weights: Value, window: Window, lengths: Sequence[Dim], groups: int = 1) -> Value:
    """An ordinary convolution with a set of filters for each phase of the stride, whose results are interleaved.

    That multiplies none of the zeros which the textbook form puts between the input's elements. `weights` is
    [channels, filters / groups, *window], and the window's padding is what to cut from the start of the full result.
    """
    for place, (axis, length) in enumerate(zip(window, lengths), 1):
        if axis.size == 1 and axis.stride > 1 and axis.before == 0:  # All phases but one would be zeros.
            plain, shorter = (
                (*window[: place - 1], WindowAxis(1), *window[place:]),
                with_extent(tuple(lengths), place - 1, x.shape[place]),
            )
            return resized(
                spaced_out(transposed_conv(x, weights, plain, shorter, groups), place, axis.stride), place, length
            )
    # A dilation beyond the stride would put more zeros between the weights than the stride puts between the inputs.
    for place, axis in enumerate(window, 1):
        x = spaced_out(x, place, axis.stride) if axis.dilation > axis.stride else x
    window = tuple(replace(axis, stride=1) if axis.dilation > axis.stride else axis for axis in window)
    rank, group_filters = len(window), weights.shape[1]
    inner, skipped = zip(*map(_phase_axis, window, x.shape[1:], lengths))
    phases = Conv(inner, groups)(x, _phase_weights(weights, window, groups))

    batch, *positions, _ = phases.shape
    strides = [axis.stride for axis in window]
    phases = reshape(phases, [batch, *positions, groups, *strides, group_filters])
    interleaved = itertools.chain(*((1 + index, rank + 2 + index) for index in range(rank)))
    phases = transpose(phases, [0, *interleaved, rank + 1, 2 * rank + 2])
    result = reshape(phases, [batch, *(n * stride for n, stride in zip(positions, strides)), groups * group_filters])
    for place, (start, length) in enumerate(zip(skipped, lengths), 1):
        result = narrow(result, place, start, length)
    return result


def _taps_per_phase(axis: WindowAxis) -> int:
    return -(-axis.span // axis.stride)


def _phase_axis(axis: WindowAxis, extent: Dim, length: Dim) -> tuple[WindowAxis, Dim]:
    """The inner window, padded no more than the kept results need, and how many interleaved results to skip."""
    taps = _taps_per_phase(axis)
    first = dims.minimum(axis.before // axis.stride, taps - 1)
    last = dims.maximum((axis.before + length - 1) // axis.stride, extent - 1)
    inner = axis if axis.stride == 1 else WindowAxis(taps)
    return replace(inner, before=taps - 1 - first, after=last - extent + 1), axis.before - first * axis.stride


def _phase_weights(weights: Value, window: Window, groups: int) -> Value:
    """From [channels, filters / groups, *window] to [*taps, channels / groups, groups * phases * filters / groups]."""
    channels, group_filters, *sizes = weights.shape
    weights = reshape(weights, [groups, channels // groups, group_filters, *sizes])
    places = range(3, 3 + 2 * len(window), 2)
    for place, axis in zip(places, window):
        taps, shape = axis.size, weights.shape
        if axis.stride > 1:  # Otherwise the inner window keeps the dilation.
            taps, weights = _taps_per_phase(axis), spaced_out(weights, place, axis.dilation)
        weights = reshape(resized(weights, place, taps * axis.stride), with_extent(shape, place, taps, axis.stride))
        weights = flip(weights, place)
    weights = transpose(weights, [*places, 1, 0, *(place + 1 for place in places), 2])
    filters = groups * math.prod(axis.stride for axis in window) * group_filters
    return reshape(weights, [*weights.shape[: len(window) + 1], filters])
