"""Formulas that keep their precision where the obvious ones lose it."""

from __future__ import annotations

from dunnock.ir.graph import Value
from dunnock.ir.types import FLOAT32, is_half
from dunnock.ops.elementwise import apply, cast, where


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
    return apply("maximum", x, 0) + log1p(apply("exp", -apply("abs", x)))
