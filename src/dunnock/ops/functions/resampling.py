"""Reading one axis at computed positions. Those beyond its ends read the ends."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.rules import with_extent
from dunnock.ir.types import FLOAT32, INT64
from dunnock.ir.values import Value, apply, as_value, cast, clip
from dunnock.ops.functions.numerics import round_half_away
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import along, broadcast_to
from dunnock.ops.primitives.sources import Iota


def take_clamped(x: Value, axis: int, positions: Value) -> Value:
    if x.shape[axis] == 1:
        return broadcast_to(x, with_extent(x.shape, axis, positions.type.size))
    return Take(axis)(x, clip(cast(positions, INT64), 0, x.shape[axis] - 1))


def blend(x: Value, axis: int, taps: Sequence[Value], weights: Sequence[Value]) -> Value:
    """The weighted sum of several readings. The weights must add up to 1."""
    if x.shape[axis] == 1:
        return take_clamped(x, axis, taps[0])
    terms = [
        take_clamped(x, axis, tap) * along(cast(weight, x.dtype), axis, x.rank) for tap, weight in zip(taps, weights)
    ]
    return functools.reduce(Value.__add__, terms)


def _source_positions(old: Dim, new: Dim, *, aligns_corners: bool, offset: float) -> Value:
    """In float32 and in LiteRT's order, because the nearest neighbour of a tie hangs on the rounding."""
    ends = dims.at_least(new, 2) if aligns_corners else 0
    step = as_value(old - ends, FLOAT32) / as_value(new - ends, FLOAT32)
    return (cast(Iota(new)(), FLOAT32) + offset) * step


def resize(x: Value, sizes: Sequence[Dim], *, is_linear: bool, aligns_corners: bool, offset: float) -> Value:
    """Channels last. `offset` is where in a pixel its centre lies."""
    for axis in range(len(sizes), 0, -1):
        old, new = x.shape[axis], sizes[axis - 1]
        if old == new and not (aligns_corners and offset):
            continue
        positions = _source_positions(old, new, aligns_corners=aligns_corners, offset=offset)
        if is_linear:
            positions = positions - offset
            below = apply("floor", positions)
            x = blend(x, axis, [below, below + 1], [1 - (positions - below), positions - below])
        else:
            x = take_clamped(x, axis, round_half_away(positions) if aligns_corners else apply("floor", positions))
    return x
