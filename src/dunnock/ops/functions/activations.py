"""Activation functions that several file formats have."""

from __future__ import annotations

import math

from dunnock.ir.values import Operand, Value, apply, cast, clip, where
from dunnock.ops.functions.numerics import expm1_below_one, log1p
from dunnock.ops.primitives.reduction import reduce


def leaky_relu(x: Value, slope: Operand) -> Value:
    return where(x < 0, x * slope, x)


def elu(x: Value, alpha: float) -> Value:
    return where(x < 0, expm1_below_one(x) * alpha, x)


def hard_sigmoid(x: Value) -> Value:
    return clip(x * (1 / 6) + 0.5, 0, 1)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x)


def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x))


def log_softmax(x: Value, axis: int) -> Value:
    """The peak's own 1 is kept out of the sum, where it would round away a confident prediction's small loss."""
    shifted = x - reduce("maximum", x, [axis])
    is_lower = shifted < 0
    ties = reduce("add", cast(apply("not", is_lower), x.dtype), [axis]) - 1
    return shifted - log1p(reduce("add", where(is_lower, apply("exp", shifted), 0), [axis]) + ties)


def gelu(x: Value, *, approximate: bool) -> Value:
    if approximate:
        gate = apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        gate = apply("erf", x * math.sqrt(0.5))
    return x * 0.5 * (gate + 1)
