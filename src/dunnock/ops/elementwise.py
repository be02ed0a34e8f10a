"""Operators that compute each element from the same position of their broadcast inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.ir.dims import Dim, Expr
from dunnock.ir.graph import Checker, Operand, Value
from dunnock.ir.limits import check_numbers
from dunnock.ir.types import BOOL, FLOAT32, TEXT, Array, DType, TensorType, is_half
from dunnock.ops.base import NUMERIC, Primitive, broadcast_shapes, check_kind, check_same_dtype, invalid
from dunnock.ops.conversion import converted
from dunnock.ops.sources import constant, extents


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


@dataclass(frozen=True)
class Pointwise(Primitive):
    def flops(self, result: TensorType, *inputs: TensorType) -> Dim:
        return result.size


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """One of `FUNCTIONS`. A NaN in `maximum` or `minimum` gives NaN, on whichever side it stands."""

    function: str

    def infer(self, check: Checker, *inputs: TensorType) -> TensorType:
        function = FUNCTIONS[self.function]
        if len(inputs) != function.arity:
            raise invalid(f"it takes {function.arity} input(s), but has {len(inputs)}")
        operands = inputs
        if self.function == "where":
            check_kind("b", condition=inputs[0])
            operands = inputs[1:]
        check_same_dtype(*operands)
        check_kind(function.kinds, input=operands[0])
        shape = broadcast_shapes(check, *(operand.shape for operand in inputs))
        return TensorType(BOOL if function.compares else operands[0].dtype, shape)

    def evaluate(self, *inputs: Array) -> Array:
        function = FUNCTIONS[self.function]
        operands = (x.astype(FLOAT32) if is_half(x.dtype) else x for x in inputs)
        with np.errstate(all="ignore"):
            return np.asarray(function.meaning(*operands), BOOL if function.compares else inputs[-1].dtype)


@dataclass(frozen=True)
class Cast(Pointwise):
    """A float becomes an integer by rounding toward zero and saturating; NaN becomes 0.

    An integer of 2 or 4 bits takes the low bits of the nearest whole number. A float is the nearest, ties to even, and
    overflows to infinity, or failing that to NaN, or failing that to its largest. The float that holds only powers of
    two rounds down. Text has the fewest digits that give the number back, and no exponent.
    """

    dtype: DType

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return converted(x, self.dtype)


def apply(function: str, *operands: Operand) -> Value:
    """Call a function of the table. Numbers and extents take the type of the last tensor among `operands`."""
    dtype = [operand for operand in operands if isinstance(operand, Value)][-1].dtype
    return Elementwise(function)(*(as_value(operand, dtype) for operand in operands))


def as_value(operand: Operand, dtype: DType) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Expr):
        return cast(extents((operand,), ()), dtype)
    if dtype == TEXT and operand == 0:  # What fills a gap.
        return constant("", TEXT)
    check_numbers([operand])
    return constant(Cast(dtype).evaluate(np.asarray(operand)))


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Cast(dtype)(x)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return apply("where", condition, chosen, otherwise)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return apply("minimum", apply("maximum", x, low), high)


def is_call(value: Value, function: str) -> bool:
    return isinstance(value.op, Elementwise) and value.op.function == function
