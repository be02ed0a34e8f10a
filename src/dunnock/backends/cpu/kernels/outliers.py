"""Finds the image tiles that Winograd's method would spoil.

Its transforms add every pixel of a tile, and every tap of a filter, into all the tile's outputs, and count on the
surplus to cancel. A NaN or an infinity never does, and an outlier leaves its rounding error behind.

Magnitudes are compared as levels: a float's bits without the sign, which are close to its logarithm. So a product is an
integer sum that cannot overflow, and NaN stands above infinity.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import numpy as np

from dunnock.backends.cpu.codegen import functions
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer, on_stack
from dunnock.backends.cpu.codegen.vectors import Variable, Vec, literal
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT16, FLOAT32, INT32, Array, DType

TAPS = 9
_PIXEL_SPREAD = {FLOAT32: 64, FLOAT16: 16}
"""The most that a tile's largest pixel may exceed the largest under one output's window, as a factor."""
_TAP_SPREAD = 256
"""The most that a layer's largest weight may exceed the largest at one of its taps, as a factor."""
_LARGEST = 2.0**40
"""Of a weight, or its product with a pixel."""
_SMALLEST = 2.0**-100
"""Of a layer's largest weight, unless that is 0. Below it, the points underflow."""
_LEAST_GAIN = 2.0**-80
"""Times a pixel that the input transform could overflow on, it still comes to `_LARGEST`."""
_MAGNITUDE_BITS = 0x7FFFFFFF
_LOWEST = -_MAGNITUDE_BITS - 1


def _level_of(number: float) -> int:
    return int(np.asarray(number, FLOAT32).view(INT32))


def _step_of(factor: float) -> int:
    """What multiplying by `factor` adds to a level."""
    return _level_of(factor) - _level_of(1)


def _levels(start: Pointer, count: Dim) -> Vec:
    return functions.cast(start.load(count), FLOAT32).convert("bitcast", INT32).apply("and", _MAGNITUDE_BITS)


def _higher(a: Vec, b: Vec) -> Vec:
    return a.intrinsic("smax", b)


def _lower(a: Vec, b: Vec) -> Vec:
    return a.intrinsic("smin", b)


def _highest(levels: Iterable[Vec]) -> Vec:
    return functools.reduce(_higher, levels)


def are_even(peaks: Array) -> bool:
    """What `OutlierGuard` asks of weights at run time, for those that are known beforehand."""
    by_tap = peaks.reshape(TAPS, -1).max(1)
    return bool(_SMALLEST <= by_tap.max() <= _LARGEST and by_tap.max() <= _TAP_SPREAD * by_tap.min())


class OutlierGuard:
    """A channel counts by its gain, the largest weight that reads it, so that channels may have unlike units."""

    def __init__(self, k: Builder, channels: int, peaks: Pointer, gains: Pointer, dtype: DType) -> None:
        """`peaks` is the largest magnitude of any filter, by [tap][channel]. `gains` is room for an int32 a channel."""
        self._k = k
        self._channels = channels
        self._gains = gains
        self._spread = _PIXEL_SPREAD[dtype]
        by_tap = [Variable(literal(k, 0, INT32)) for _ in range(TAPS)]
        for channel, count in k.vectors(channels):
            levels = [_levels(peaks + (tap * channels + channel), count) for tap in range(TAPS)]
            for peak, level in zip(by_tap, levels):
                peak.value = _higher(peak.value, level)
            # Held below zero, so that adding a pixel's level stays within int32.
            (gains + channel).store(_highest([*levels, literal(k, _level_of(_LEAST_GAIN), INT32)]) - _MAGNITUDE_BITS)
        tops = [peak.value.across(_higher) for peak in by_tap]
        top = _highest(tops)
        is_lopsided = top - _step_of(_TAP_SPREAD) > functools.reduce(_lower, tops)
        is_faint = (top > 0).apply("and", top < _level_of(_SMALLEST))
        self._has_uneven_weights = is_lopsided.apply("or", is_faint).apply("or", top > _level_of(_LARGEST))

    def spoils(self, side: int, pixel: Callable[[Dim, Dim], Pointer], rows: Dim, columns: Dim) -> Dim:
        """1 for a tile that must be convolved directly, or else 0. It has `rows` by `columns` outputs in the image."""
        k = self._k
        span = side + 2
        lowest = literal(k, _LOWEST, INT32)
        triples = on_stack(k, span * side * k.lanes, INT32)
        top = Variable(lowest)
        for y in k.loop(span):
            starts = [pixel(y, x) for x in range(span)]
            peaks = [Variable(lowest) for _ in starts]
            for channel, count in k.vectors(self._channels):
                gain = (self._gains + channel).load()
                for start, peak in zip(starts, peaks):
                    peak.value = _higher(peak.value, _levels(start + channel, count) + gain)
            line = [peak.value for peak in peaks]
            top.value = _highest([top.value, *line])
            for x in range(side):
                (triples + (y * side + x) * k.lanes).store(_highest(line[x : x + 3]))
        largest = top.value.across(_higher)
        least = Variable(largest)
        for row, column in k.nest([(0, rows), (0, columns)]):
            window = _highest((triples + ((row + tap) * side + column) * k.lanes).load() for tap in range(3))
            least.value = _lower(least.value, window.across(_higher))
        is_huge = largest > _level_of(_LARGEST) + _level_of(1) - _MAGNITUDE_BITS
        has_outlier = largest - _step_of(self._spread) > least.value
        verdict = is_huge.apply("or", has_outlier).apply("or", self._has_uneven_weights)
        return k.integer(k.pure(f"zext i1 {verdict.lane(0)} to i64"), (0, 1))
