"""Pooling over regions of interest, of images with their channels last.

Tensors here have the axes [region, bin row, bin column, sample row, sample column], and then perhaps channels. Every
bin gets as many samples as the largest needs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dunnock.ir.dims import Dim
from dunnock.ir.types import INT64
from dunnock.ir.values import Elementwise, Value, apply, as_value, cast, clip, where
from dunnock.ops.functions.gathering import checked, from_start, take_points
from dunnock.ops.functions.interpolation import Tap, clamped, interpolate, linear_taps, weighted_readings
from dunnock.ops.functions.numerics import round_half_away
from dunnock.ops.primitives.movement import along, narrow, reshape, unsqueeze
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.primitives.sources import Iota

_RANK = 5
_SAMPLE_AXES = (3, 4)


@dataclass(frozen=True)
class Regions:
    """`boxes` is [region, 4] as left, top, right and bottom, and `images` holds each one's place in the batch.

    `bound` gives a number that no element of a tensor of counts exceeds, given the extent of the axis.
    """

    x: Value
    boxes: Value
    images: Value
    bins: Sequence[int]
    scale: float
    bound: Callable[[Value, Dim], Dim]

    def _edges(self, axis: int) -> list[Value]:
        return [along(narrow(self.boxes, 1, column - axis, 1), 0, _RANK) * self.scale for column in (1, 3)]

    @property
    def _numbers(self) -> Value:
        return along(checked(from_start(self.images, self.x.shape[0]), self.x.shape[0]), 0, _RANK)

    def _aligned_axis(self, axis: int, ratio: int, is_centered: bool) -> tuple[list[Tap], Value, Value]:
        """The taps of the samples, which of those samples belong to their bin, and how many do."""
        (start, end), extent = (edge - 0.5 * is_centered for edge in self._edges(axis)), self.x.shape[1 + axis]
        size = (end - start if is_centered else apply("maximum", end - start, 1)) / self.bins[axis]
        count = as_value(ratio, size.dtype) if ratio > 0 else apply("ceil", size)
        most = ratio if ratio > 0 else self.bound(cast(count, INT64), extent)
        bin_numbers, samples = (
            along(cast(Iota(n)(), size.dtype), place + axis, _RANK) for n, place in ((self.bins[axis], 1), (most, 3))
        )
        coordinate = start + bin_numbers * size + (samples + 0.5) * size / apply("maximum", count, 1)
        belongs = samples < count
        counts = apply("and", belongs, apply("equal", coordinate, clip(coordinate, -1, extent)))
        taps = [clamped(tap, extent) for tap in linear_taps(clip(coordinate, 0, extent - 1))]
        return [Tap(tap.position, tap.weight, counts) for tap in taps], belongs, count

    def aligned(self, ratio: int, *, is_centered: bool, is_average: bool) -> Value:
        """With `ratio` samples along each side of a bin, or if that is 0, one for each pixel."""
        axes, belongs, (rows, columns) = zip(*(self._aligned_axis(axis, ratio, is_centered) for axis in (0, 1)))
        count = unsqueeze(apply("maximum", rows, 0) * apply("maximum", columns, 0), [-1])
        if is_average:
            total = reduce("add", interpolate(self.x, self._numbers, axes), _SAMPLE_AXES)
            return _finished(total / apply("maximum", count, 1))
        # ONNX's test data and ONNX Runtime take the largest weighted corner, not the largest interpolated sample.
        corners = functools.reduce(Elementwise("maximum"), weighted_readings(self.x, self._numbers, axes))
        largest = reduce("maximum", where(unsqueeze(apply("and", *belongs), [-1]), corners, -math.inf), _SAMPLE_AXES)
        return _finished(where(count > 0, largest, 0))

    def _whole_axis(self, axis: int) -> tuple[Value, Value]:
        """The positions in each bin, with its last one repeated as needed, and whether it has any."""
        (start, end), extent = map(round_half_away, self._edges(axis)), self.x.shape[1 + axis]
        size = apply("maximum", end - start + 1, 1) / self.bins[axis]
        numbers = along(cast(Iota(self.bins[axis])(), size.dtype), 1 + axis, _RANK)
        edges = apply("floor", numbers * size), apply("ceil", (numbers + 1) * size)
        low, high = (cast(clip(edge + start, 0, extent), INT64) for edge in edges)
        positions = low + along(Iota(self.bound(high - low, extent))(), 3 + axis, _RANK)
        return apply("maximum", apply("minimum", positions, high - 1), 0), low < high

    def pooled(self) -> Value:
        """The largest of the whole pixels in each bin."""
        positions, is_filled = zip(self._whole_axis(0), self._whole_axis(1))
        largest = reduce("maximum", take_points(self.x, [self._numbers, *positions]), _SAMPLE_AXES)
        return _finished(where(unsqueeze(apply("and", *is_filled), [-1]), largest, 0))


def _finished(pooled: Value) -> Value:
    return reshape(pooled, (*pooled.shape[:3], pooled.shape[-1]))
