"""Formulas that keep their precision where the obvious ones lose it."""

from __future__ import annotations

from dunnock.ir.types import FLOAT32, is_half, kind_of
from dunnock.ir.values import Value, apply, cast, where


def widened(x: Value) -> Value:
    """float16 and bfloat16 as float32, for sums that would overflow or lose their digits. Other types stay."""
    return cast(x, FLOAT32) if is_half(x.dtype) else x


def log1p(x: Value) -> Value:
    """The logarithm of the rounded sum, corrected by what the rounding lost."""
    total = x + 1
    lost = where(apply("abs", x) < 0.5, (x - (total - 1)) / total, 0)
    return apply("log", total) + lost


def expm1_below_one(x: Value) -> Value:
    half = apply("tanh", x * 0.5)
    return half * 2 / (1 - half)


def expm1(x: Value) -> Value:
    return where(x < 1, expm1_below_one(x), apply("exp", x) - 1)


def softplus(x: Value) -> Value:
    """Both halves take the same side at 0, where `maximum` and `abs` would leave no slope."""
    is_positive = x > 0
    return where(is_positive, x, 0) + log1p(apply("exp", where(is_positive, -x, x)))


def round_half_away(x: Value) -> Value:
    """As C's `round`. Adding a half first would be wrong just below one."""
    magnitude = apply("abs", x)
    below = apply("floor", magnitude)
    rounded = where(magnitude - below < 0.5, below, below + 1)
    return where(x < 0, -rounded, rounded)


def floor_divide(a: Value, b: Value) -> Value:
    if kind_of(a.dtype) == "f":
        return apply("floor", a / b)
    is_inexact_and_negative = apply("not", apply("equal", apply("remainder", a, b), apply("fmod", a, b)))
    return a / b - cast(is_inexact_and_negative, a.dtype)
