"""Chooses the range of real numbers that a tensor's 256 levels cover."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dunnock.ir.types import Array, Quantization

_HALF_BINS = 4096
_STEPS = 255
_LEAST_REACH = 2.0**-60
_KEPT_FRACTIONS = np.geomspace(1, 1 / 16, 65)
# Clipping errors all lean one way, and fall on the strongest responses, so they do more harm than rounding does.
_CLIPPING_WEIGHT = 4


class Histogram:
    """Counts values in one pass. Its reach is a power of two, so that widening it merges whole bins."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self._reach = _LEAST_REACH
        self._counts: Array = np.zeros(2 * _HALF_BINS)

    def add(self, values: Array) -> None:
        """`values` must be finite. Zeros are left out: they are stored exactly, whatever the range."""
        if not values.size:
            return
        self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
        if (largest := max(-self.low, self.high)) >= self._reach:
            centers, self._reach = self._centers(), 2.0 ** math.frexp(largest)[1]
            self._counts = np.bincount(self._bins(centers), self._counts, 2 * _HALF_BINS)
        self._counts += np.bincount(self._bins(values.ravel()), minlength=2 * _HALF_BINS)
        self._counts[_HALF_BINS] -= values.size - np.count_nonzero(values)

    def relative_noise(self, low: Array, high: Array) -> Array:
        """The energy of the rounding and clipping errors over that of the values, for each range."""
        counts, centers = self._counts[self._counts > 0], self._centers()[self._counts > 0]
        if not counts.size:
            return np.zeros(len(low))
        clipping = (centers - centers.clip(low[:, None], high[:, None])) ** 2 @ counts
        rounding = ((high - low) / _STEPS) ** 2 / 12 * counts.sum()
        return np.asarray((_CLIPPING_WEIGHT * clipping + rounding) / (centers**2 @ counts))

    def _bins(self, values: Array) -> Array:
        return np.asarray(np.floor(values * (_HALF_BINS / self._reach)).astype(np.intp) + _HALF_BINS)

    def _centers(self) -> Array:
        return (np.arange(-_HALF_BINS, _HALF_BINS) + 0.5) * (self._reach / _HALF_BINS)


def choose_quantization(histograms: Sequence[Histogram], *, clips: bool = True) -> Quantization:
    """The uint8 scale and zero point with the least noise for tensors that share them. Zero is always a level."""
    low, high = min(each.low for each in histograms), max(each.high for each in histograms)
    if high - low < _LEAST_REACH:
        return Quantization(scale=float(np.float32(1 / _STEPS)))

    def best(lows: Array, highs: Array) -> tuple[float, float]:
        index = np.argmin(np.sum([each.relative_noise(lows, highs) for each in histograms], axis=0))
        return float(lows[index]), float(highs[index])

    if clips:
        low, high = best(np.full_like(_KEPT_FRACTIONS, low), high * _KEPT_FRACTIONS)
        low, high = best(low * _KEPT_FRACTIONS, np.full_like(_KEPT_FRACTIONS, high))
    scale = float(np.float32((high - low) / _STEPS))
    return Quantization(scale=scale, zero_point=min(round(-low / scale), _STEPS))
