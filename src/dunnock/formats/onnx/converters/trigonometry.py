"""The hyperbolic functions, and the inverses of those and of the circular ones."""

from __future__ import annotations

import math
from collections.abc import Callable

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.values import Value, apply, cast, where
from dunnock.ops.functions.numerics import expm1, log1p, widened

_HUGE = 2.0**28
"""Beside the square of this, 1 is lost even in float64."""
_STEEP = 20
"""Beside the exponential of this, its reciprocal is lost even in float64."""


def _other_side(x: Value) -> Value:
    return apply("sqrt", (1 - x) * (x + 1))


def _odd(x: Value, of_size: Callable[[Value], Value]) -> Value:
    result = of_size(where(x < 0, -x, x))  # `abs` has no slope at 0.
    return where(x < 0, -result, result)


def _half_exp(size: Value, when_small: Value) -> Value:
    """In two factors, since the whole exponential overflows before its half does."""
    root = apply("exp", size * 0.5)
    return where(size > _STEEP, root * 0.5 * root, when_small)


def _log_of_double(x: Value, when_small: Value) -> Value:
    return where(x > _HUGE, apply("log", x) + math.log(2), when_small)


def _asinh(size: Value) -> Value:
    return _log_of_double(size, log1p(size + size * size / (apply("sqrt", size * size + 1) + 1)))


_FORMULAS: dict[str, Callable[[Value], Value]] = {
    "Acos": lambda x: apply("atan2", _other_side(x), x),
    "Asin": lambda x: apply("atan2", x, _other_side(x)),
    "Atan": lambda x: apply("atan2", x, 1),
    "Cosh": lambda x: _half_exp(apply("abs", x), (apply("exp", x) + apply("exp", -x)) * 0.5),
    "Sinh": lambda x: _odd(x, lambda size: _half_exp(size, (expm1(size) - expm1(-size)) * 0.5)),
    "Acosh": lambda x: _log_of_double(x, log1p(x - 1 + apply("sqrt", x - 1) * apply("sqrt", x + 1))),
    "Asinh": lambda x: _odd(x, _asinh),
    "Atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
}


@converts(*_FORMULAS)
def _by_formula(node: Node) -> Value:
    x = node.floating()
    return cast(_FORMULAS[node.operator](widened(x)), x.dtype)
