"""Running sums."""

from __future__ import annotations

from dunnock.ir.graph import Value
from dunnock.ops.base import with_extent
from dunnock.ops.elementwise import apply, where
from dunnock.ops.movement import along, narrow, pad, reshape, unsqueeze
from dunnock.ops.reduction import reduce
from dunnock.ops.sources import Iota


def _shifted(x: Value, axis: int, distance: int, *, backward: bool) -> Value:
    zeros = (0,) * x.rank
    amounts = with_extent(zeros, axis, distance)
    grown = pad(x, zeros, amounts) if backward else pad(x, amounts, zeros)
    return narrow(grown, axis, distance if backward else 0, x.shape[axis])


def cumulative_sum(x: Value, axis: int, *, exclusive: bool, backward: bool) -> Value:
    extent = x.shape[axis]
    if exclusive:
        x = _shifted(x, axis, 1, backward=backward)
    if isinstance(extent, int):
        for doubling in range(max(extent - 1, 0).bit_length()):
            x = x + _shifted(x, axis, 2**doubling, backward=backward)
        return x
    # The number of doublings is unknown, so each position sums a masked copy of the axis.
    target, source = (along(Iota(extent)(), place, x.rank + 1) for place in (axis, axis + 1))
    counts = apply("less_equal", target, source) if backward else apply("less_equal", source, target)
    return reshape(reduce("add", where(counts, unsqueeze(x, [axis]), 0), [axis + 1]), x.shape)
