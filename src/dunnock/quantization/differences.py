"""How far one tensor is from another, with its unlike parts judged apart.

One norm over a detector's output would be that of its boxes, in pixels, whatever became of its scores.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dunnock.ir.types import FLOAT64, Array
from dunnock.quantization.provenance import COLUMNS

# What a mask sets to -inf or -3.4e38 is the same in both, and would drown every error.
_MASKED = 1e18
# Fewer elements may be small by chance.
_LEAST_BRANCH = 8
# Columns are unlike the rest if they are this many times smaller than the next larger one, or than all together.
_GAP_RATIO, _DROWNED_RATIO = 4, 32
# Against taking a few values that happen to be small for a part.
_ODDS = 1000
# A column that a ReLU mostly holds at zero is small because it seldom fires.
_LEAST_ACTIVE_SHARE = 0.25
# A part that never passes this is near zero. That columns are a part is only inferred, so more is asked of them.
_LEAST_BRANCH_PEAK, _LEAST_COLUMN_PEAK = 1e-4, 1e-2


class _Cells(NamedTuple):
    """An entry for each tag. All but `noise`, the sum of squared differences, describe the expected elements."""

    tags: Array
    elements: Array
    active: Array
    total: Array
    energy: Array
    noise: Array
    peak: Array


class Difference:
    """Accumulates over batches."""

    def __init__(self) -> None:
        self._cells: _Cells | None = None
        self._compared = 0
        self._unequal = 0.0
        self.largest = 0.0
        """Of any one element."""

    def add(self, found: Array, expected: Array, tags: Array | None = None) -> None:
        """`tags` are those of `provenance`. Without them the tensor is one part. NaN agrees only with NaN."""
        if found.shape != expected.shape:
            self._unequal = self.largest = math.inf
            return
        self._compared += expected.size
        if found.dtype.kind in "OTU" or expected.dtype.kind in "OTU":
            self._unequal += np.count_nonzero(found != expected)
            self.largest = math.inf if self._unequal else 0.0
            return
        wide = np.complex128 if "c" in (found.dtype.kind, expected.dtype.kind) else FLOAT64
        with np.errstate(all="ignore"):
            found, expected = (x.astype(wide).ravel() for x in (found, expected))
            counted = ((np.abs(expected) < _MASKED) | (found != expected)) & ~(np.isnan(found) & np.isnan(expected))
            exact = expected[counted]
            gaps = np.abs(found[counted] - exact)
            sizes = np.abs(exact)
            sums = (np.ones(exact.size), sizes > 0, exact.real, sizes**2, gaps**2)
            if tags is None:
                cells = _Cells(*map(np.atleast_1d, (0, *map(np.sum, sums), sizes.max(initial=0))))
            else:
                cells = _merged(_Cells(tags.ravel()[counted], *sums, sizes))
        self._unequal += np.count_nonzero(gaps)
        self.largest = max(self.largest, float(gaps.max(initial=0)))
        self._cells = cells if self._cells is None else _merged(_Cells(*map(np.concatenate, zip(self._cells, cells))))

    def share(self) -> float:
        """Of the elements, those that differ at all: the measure for indices and flags."""
        return float(self._unequal / max(self._compared, 1))

    def error(self, floor: float = 0.0) -> float:
        """The relative L2 error of the whole or of its worst part, whose elements count as at least `floor`."""
        if self.largest == math.inf:
            return math.inf
        if (cells := self._cells) is None:
            return 0.0
        worst = relative_error(cells.noise.sum(), max(cells.energy.sum(), floor**2 * cells.elements.sum()))
        if not 0 < worst < math.inf:
            return worst
        unit = min(1.0, _root_mean_square(cells, np.arange(cells.tags.size)))
        for part, least_peak in _parts(cells):
            if cells.energy[part].sum() > cells.energy.sum() / 2:
                continue  # Nothing larger hides it.
            # A part that is near zero has no size of its own to be judged by.
            least = max(floor, unit) if cells.peak[part].max() < least_peak * unit else floor
            signal = max(cells.energy[part].sum(), least**2 * cells.elements[part].sum())
            worst = max(worst, relative_error(cells.noise[part].sum(), signal))
        return worst


def relative_error(noise: float, signal: float) -> float:
    """From two sums of squares. NaN counts as infinitely wrong."""
    if noise == 0:
        return 0.0
    return math.sqrt(noise / signal) if math.isfinite(noise) and 0 < signal < math.inf else math.inf


def _merged(cells: _Cells) -> _Cells:
    """With one entry for each distinct tag."""
    tags, places = np.unique(cells.tags, return_inverse=True)
    peak = np.zeros(tags.size)
    np.maximum.at(peak, places, cells.peak)
    elements, active, total, energy, noise = (np.bincount(places, sums, tags.size) for sums in cells[1:-1])
    return _Cells(tags, elements, active, total, energy, noise, peak)


def _root_mean_square(cells: _Cells, part: Array) -> float:
    return math.sqrt(cells.energy[part].sum() / cells.elements[part].sum())


def _parts(cells: _Cells) -> Iterator[tuple[Array, float]]:
    """The places of each part's cells, and the peak below which it is near zero."""
    _, branches = np.unique(cells.tags // COLUMNS, return_inverse=True)
    is_short = np.bincount(branches, cells.elements)[branches] < _LEAST_BRANCH
    # Short branches stand as further columns of the longest, or of each other.
    branches[is_short] = np.bincount(branches, cells.elements).argmax()
    for branch in np.unique(branches):
        members = np.flatnonzero(branches == branch)
        yield members, _LEAST_BRANCH_PEAK
        for part in _split_by_size(cells, members):
            yield part, _LEAST_COLUMN_PEAK


def _split_by_size(cells: _Cells, members: Array) -> Iterator[Array]:
    members = members[cells.active[members] >= _LEAST_ACTIVE_SHARE * cells.elements[members]]
    sizes = np.sqrt(cells.energy[members] / cells.active[members])
    order = np.argsort(sizes)
    members, sizes = members[order], sizes[order]
    while (smaller := _count_smaller(cells, members, sizes)) > 0:
        yield members[smaller:]
        members, sizes = members[:smaller], sizes[:smaller]
    if 0 < members.size < order.size:
        yield members


def _count_smaller(cells: _Cells, members: Array, sizes: Array) -> int:
    """How many of these columns, which rise in size, are unlike the largest. Fewer samples need a wider ratio."""
    if members.size < 2 or not sizes[-1] > 0:
        return 0
    # Samples that hardly vary, like a still camera's frames, tell little more than one does.
    steady = (cells.total[members] ** 2 / cells.elements[members]).sum() / cells.energy[members].sum()
    samples = 1 + (cells.elements[members] - 1) * max(1 - steady, 0)
    gap_ratios = np.maximum(_GAP_RATIO, _ODDS ** (1 / np.cumsum(samples)[:-1]))
    drowned_ratios = np.maximum(_DROWNED_RATIO, (_ODDS * members.size) ** (1 / samples[:-1]))
    is_below_gap = sizes[:-1] * gap_ratios < sizes[1:]
    is_drowned = sizes[:-1] * drowned_ratios < _root_mean_square(cells, members)
    return int(np.flatnonzero(is_below_gap | is_drowned).max(initial=-1)) + 1
