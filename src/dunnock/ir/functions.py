"""The element-wise functions, each with its NumPy meaning."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.ir.rules import NUMERIC
from dunnock.ir.types import Array


def _divide(a: Array, b: Array) -> Any:
    """Integers round toward zero, and give 0 when divided by 0."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return np.power(a, b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


def _erf(x: Array) -> Array:
    return np.vectorize(math.erf, otypes=[np.float64])(x)  # type: ignore[no-any-return]


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x.astype(np.float64)))


@dataclass(frozen=True)
class Function:
    meaning: Callable[..., Any]
    arity: int
    kinds: str
    compares: bool = False


_ANY = NUMERIC + "b"
FUNCTIONS = {
    "add": Function(np.add, 2, NUMERIC),
    "subtract": Function(np.subtract, 2, NUMERIC),
    "multiply": Function(np.multiply, 2, NUMERIC),
    "divide": Function(_divide, 2, NUMERIC),
    "remainder": Function(np.remainder, 2, NUMERIC),
    "fmod": Function(np.fmod, 2, NUMERIC),
    "power": Function(_power, 2, NUMERIC),
    "atan2": Function(np.arctan2, 2, "f"),
    "maximum": Function(np.maximum, 2, _ANY),
    "minimum": Function(np.minimum, 2, _ANY),
    "negative": Function(np.negative, 1, NUMERIC),
    "abs": Function(np.abs, 1, NUMERIC),
    "erf": Function(_erf, 1, "f"),
    "sigmoid": Function(_sigmoid, 1, "f"),
    **{
        name: Function(getattr(np, name), 1, "f")
        for name in ("sqrt", "exp", "log", "tanh", "floor", "ceil", "rint", "sin", "cos", "tan")
    },
    "equal": Function(np.equal, 2, _ANY + "T", compares=True),
    "less": Function(np.less, 2, NUMERIC, compares=True),
    "less_equal": Function(np.less_equal, 2, NUMERIC, compares=True),
    "and": Function(np.bitwise_and, 2, "biu"),
    "or": Function(np.bitwise_or, 2, "biu"),
    "xor": Function(np.bitwise_xor, 2, "biu"),
    "not": Function(np.invert, 1, "biu"),
    "where": Function(np.where, 3, _ANY + "T"),
}
