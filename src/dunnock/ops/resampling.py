"""Reading one axis at computed positions. Those beyond its ends read the ends."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from dunnock.ir.graph import Value
from dunnock.ir.types import INT64
from dunnock.ops.elementwise import cast, clip
from dunnock.ops.indexing import Take
from dunnock.ops.movement import along


def take_clamped(x: Value, axis: int, positions: Value) -> Value:
    return Take(axis)(x, clip(cast(positions, INT64), 0, x.shape[axis] - 1))


def blend(x: Value, axis: int, taps: Sequence[Value], weights: Sequence[Value]) -> Value:
    """The weighted sum of several readings."""
    terms = [
        take_clamped(x, axis, tap) * along(cast(weight, x.dtype), axis, x.rank) for tap, weight in zip(taps, weights)
    ]
    return functools.reduce(Value.__add__, terms)
