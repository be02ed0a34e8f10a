"""Tensors that count."""

from __future__ import annotations

import math
from typing import Any

from dunnock.ir import dims
from dunnock.ir.rules import NUMERIC, check_kind, check_same_dtype, invalid
from dunnock.ir.types import FLOAT64, INT64, kind_of
from dunnock.ir.values import Value, apply, cast, clip, where
from dunnock.ops.composites.shape_assertions import expect
from dunnock.ops.data_sizes import DataSizes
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
    if delta == 0:
        raise invalid("its delta is 0")
    if kind_of(first.dtype) != "f" and isinstance(delta, int):
        length = dims.maximum(-((start - limit) // delta), 0)
    elif dims.is_static((start, limit, delta)):
        length = _range_length(start, limit, delta)
    else:
        length = dims.call(_range_length, start, limit, delta, within=(0, math.inf))
    return _counted(length, first, step, start, delta)


def _counted(length: dims.Dim, first: Value, step: Value, start: Any, delta: Any) -> Value:
    dtype = first.dtype
    first, step = widened(reshape(first, ())), widened(reshape(step, ()))
    result = cast(Iota(length)(), first.dtype)
    result = result if delta == 1 else result * step
    return cast(result if start == 0 else result + first, dtype)


def range_between(first: Value, last: Value, step: Value, sizes: DataSizes) -> Value:
    """As `arange`, from three tensors of one number. Where only a run can tell one, it decides the length."""
    given = {"start": first, "limit": last, "delta": step}
    for role, value in given.items():
        check_kind(NUMERIC, **{f"its {role}": value.type})
        if dims.equal(value.type.size, 1) == 0:
            raise invalid(f"its {role} must be one number, but is {value.type}")
    check_same_dtype(first.type, last.type, step.type)
    start, limit, delta = (None if data is None else data.item() for data in map(sizes.known, given.values()))
    if None not in (start, limit, delta) or delta == 0:
        return arange(first, step, start, limit, delta)
    wide = FLOAT64 if kind_of(first.dtype) == "f" else INT64
    low, high, stride = (cast(reshape(value, ()), wide) for value in given.values())
    distance = high if start == 0 else high - low
    if wide == FLOAT64:
        steps = apply("ceil", distance / stride)
        steps = cast(where(apply("abs", steps) < math.inf, steps, 0), INT64)
    else:
        steps = distance if delta == 1 else (distance + stride - clip(stride, -1, 1)) / stride
    if delta is None:
        is_moving = sizes.size(cast(apply("not", apply("equal", stride, 0)), INT64))
        step = expect(step, is_moving, "its delta is 0")
    return _counted(sizes.at_least_zero(sizes.integers(steps)[0]), first, step, start, delta)
