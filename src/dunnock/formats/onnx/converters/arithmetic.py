"""Arithmetic, comparison, logic and casts."""

from __future__ import annotations

import functools
import math

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.formats.onnx.tensors import dtype_of
from dunnock.ir.rules import NUMERIC, check_kind, invalid
from dunnock.ir.types import BOOL, FLOAT64, SMALL_FLOAT, TEXT, bit_width, is_half, kind_of, widened_dtype
from dunnock.ir.values import Cast, Elementwise, Value, apply, cast, constant, scalar_of, where
from dunnock.ops.functions.activations import sign
from dunnock.ops.functions.numerics import expm1, log1p
from dunnock.ops.functions.small_types import ROUND_MODES, stored_as
from dunnock.ops.primitives.bits import same_bits
from dunnock.ops.primitives.movement import broadcast_to

_SAME_MEANING = {
    **{name: name.lower() for name in ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Sin", "Sqrt", "Tan")},
    **{name: name.lower() for name in ("Add", "Equal", "Less", "Sigmoid", "Tanh", "Where")},
    **{prefix + name: name.lower() for name in ("And", "Not", "Or", "Xor") for prefix in ("", "Bitwise")},
    "Div": "divide",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Round": "rint",
    "Sub": "subtract",
}
_MIRRORED = {"Greater": "less", "GreaterOrEqual": "less_equal"}
_INFINITY_SATURATES = 24
"""Before this opset, a saturating cast made NaN of an infinity in the types that have no negative zero."""
_VARIADIC = {"Max": "maximum", "Mean": "add", "Min": "minimum", "Sum": "add"}


@converts(*_SAME_MEANING)
def _same_meaning(node: Node) -> Value:
    return Elementwise(_SAME_MEANING[node.operator])(*node.all_inputs())


@converts(*_MIRRORED)
def _mirrored(node: Node) -> Value:
    return apply(_MIRRORED[node.operator], node.input(1), node.input(0))


@converts(*_VARIADIC)
def _variadic(node: Node) -> Value:
    operands = node.all_inputs()
    result = functools.reduce(Elementwise(_VARIADIC[node.operator]), operands)
    return result / len(operands) if node.operator == "Mean" else result


@converts("Mod")
def _mod(node: Node) -> Value:
    return apply("fmod" if node.flag("fmod") else "remainder", node.input(0), node.input(1))


@converts("Pow")
def _pow(node: Node) -> Value:
    base, exponent = node.input(0), node.input(1)
    check_kind(NUMERIC, base=base.type, exponent=exponent.type)
    working = base.dtype if exponent.dtype == base.dtype else widened_dtype(base.dtype)
    if kind_of(base.dtype) != "f" and kind_of(exponent.dtype) == "f":
        working = FLOAT64
    result, fixed = apply("power", cast(base, working), cast(exponent, working)), scalar_of(exponent)
    if kind_of(working) == "f" and kind_of(exponent.dtype) != "f" and (fixed is None or abs(fixed) > 2**24):
        # As a float, a large exponent is always even.
        is_odd = cast(apply("and", exponent, 1), BOOL)
        result = where(apply("and", is_odd, base < 0), -apply("abs", result), result)
    return cast(result, base.dtype)


@converts("Reciprocal")
def _reciprocal(node: Node) -> Value:
    return 1 / node.floating()


@converts("Sign")
def _sign(node: Node) -> Value:
    return sign(node.input())


@converts("Log1p")
def _log1p(node: Node) -> Value:
    return log1p(node.floating())


@converts("Expm1")
def _expm1(node: Node) -> Value:
    return expm1(node.floating())


def _any_float(node: Node) -> Value:
    x = node.input()
    return cast(x, widened_dtype(x.dtype)) if kind_of(x.dtype) == SMALL_FLOAT else node.floating()


@converts("IsNaN")
def _is_nan(node: Node) -> Value:
    x = _any_float(node)
    return apply("not", apply("equal", x, x))


@converts("IsInf")
def _is_inf(node: Node) -> Value:
    x = _any_float(node)
    wanted = {"detect_negative": -math.inf, "detect_positive": math.inf}
    matches = [apply("equal", x, infinity) for name, infinity in wanted.items() if node.flag(name, True)]
    return functools.reduce(Elementwise("or"), matches) if matches else broadcast_to(constant(False, BOOL), x.shape)


@converts("Cast", "CastLike")
def _cast(node: Node) -> Value:
    dtype = dtype_of(node.integer("to"), "its result") if node.operator == "Cast" else node.input(1).dtype
    x, saturates, round_mode = node.input(), node.flag("saturate", True), node.choice("round_mode", ROUND_MODES)
    if is_half(dtype):
        return Cast(dtype)(x)  # Even from the same type, whose arithmetic may have kept more digits.
    if saturates and node.opset < _INFINITY_SATURATES and kind_of(dtype) == SMALL_FLOAT and "fnuz" in dtype.name:
        x = cast(x, FLOAT64)
        x = where(apply("abs", x) < math.inf, x, math.nan)
    return stored_as(x, dtype, saturates=saturates, round_mode=round_mode)


@converts("BitCast")
def _bit_cast(node: Node) -> Value:
    x, dtype = node.input(), dtype_of(node.integer("to"), "its result")
    if TEXT in (x.dtype, dtype) or bit_width(x.dtype) != bit_width(dtype):
        raise invalid(f"the bits of {x.dtype} cannot be read as {dtype}")
    return same_bits(x, dtype)
