"""Rounding into the types that only store numbers, with the choices that a plain `Cast` does not offer."""

from __future__ import annotations

import math

from dunnock.ir.types import FLOAT32, FLOAT64, SMALL_FLOAT, DType, is_power_of_two, kind_of, range_of, widened_dtype
from dunnock.ir.values import Value, apply, cast, clip, where

ROUND_MODES = ("up", "down", "nearest")


def stored_as(x: Value, dtype: DType, *, saturates: bool, round_mode: str = "up") -> Value:
    """`saturates` keeps a small float within its finite range. `round_mode` is for the type that holds only powers."""
    if kind_of(dtype) != SMALL_FLOAT:
        return cast(x, dtype)
    if is_power_of_two(dtype):
        return _as_power(apply("abs", cast(x, FLOAT64)), dtype, saturates, round_mode)
    if not saturates:
        return cast(x, dtype)
    return cast(clip(cast(x, FLOAT32 if widened_dtype(x.dtype) == FLOAT32 else FLOAT64), *range_of(dtype)), dtype)


def _as_power(x: Value, dtype: DType, saturates: bool, round_mode: str) -> Value:
    kept = clip(x, *range_of(dtype))
    x = kept if saturates else where(apply("equal", kept, x), x, math.nan)
    if round_mode == "down":
        return cast(x, dtype)
    below = cast(cast(x, dtype), FLOAT64)
    rises = below < x if round_mode == "up" else apply("less_equal", below * 1.5, x)
    return cast(where(rises, below * 2, below), dtype)
