"""Tensors that count."""

from __future__ import annotations

import math
from typing import Any

from dunnock.ir import dims
from dunnock.ir.rules import invalid
from dunnock.ir.types import kind_of
from dunnock.ir.values import Value, cast
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.movement import along, reshape
from dunnock.ops.primitives.sources import Iota


def _range_length(start: Any, limit: Any, delta: Any) -> int:
    steps = (limit - start) / delta if delta else 0
    return max(math.ceil(steps), 0) if math.isfinite(steps) else 0


def diagonal_numbers(rows: dims.Dim, columns: dims.Dim) -> Value:
    """A matrix of how far each position lies above the main diagonal."""
    return along(Iota(columns)(), 1, 2) - along(Iota(rows)(), 0, 2)


def arange(first: Value, step: Value, start: Any, limit: Any, delta: Any) -> Value:
    """`start` and `delta` are what `first` and `step` are known to hold: numbers, or extents."""
    dtype = first.dtype
    if delta == 0:
        raise invalid("its delta is 0")
    if kind_of(dtype) != "f" and isinstance(delta, int):
        length = dims.maximum(-((start - limit) // delta), 0)
    elif dims.is_static((start, limit, delta)):
        length = _range_length(start, limit, delta)
    else:
        length = dims.call(_range_length, start, limit, delta, within=(0, math.inf))
    first, step = widened(reshape(first, ())), widened(reshape(step, ()))
    result = cast(Iota(length)(), first.dtype)
    result = result if delta == 1 else result * step
    return cast(result if start == 0 else result + first, dtype)
