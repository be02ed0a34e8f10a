"""Element-wise operators, in types that ONNX Runtime has kernels for, and with our meaning at the edges."""

from __future__ import annotations

import math

import numpy as np

from dunnock.formats.onnx.writer.standard import (
    common_integer,
    is_standard,
    standard,
    stored_data,
    stored_scalar,
    writes,
)
from dunnock.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, TensorType
from dunnock.ir.values import Cast, Elementwise, Value, apply, as_value, cast, clip, constant, where
from dunnock.ops.primitives.bits import Bitcast
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.lookup import Lookup
from dunnock.ops.primitives.movement import broadcast_to, reshape, unsqueeze
from dunnock.ops.primitives.reduction import reduce

_NAMES = {
    **{name.lower(): name for name in ("Abs", "Add", "Ceil", "Cos", "Equal", "Erf", "Exp", "Floor", "Less", "Log")},
    **{name.lower(): name for name in ("And", "Not", "Or", "Sigmoid", "Sin", "Sqrt", "Tan", "Tanh", "Where", "Xor")},
    "divide": "Div",
    "less_equal": "LessOrEqual",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negative": "Neg",
    "power": "Pow",
    "remainder": "Mod",
    "rint": "Round",
    "subtract": "Sub",
}
_BITWISE = ("and", "not", "or", "xor")
_SAME_WHEN_WRAPPED = ("add", "equal", "multiply", "negative", "subtract", "where")
_ERF_IS_ONE_BEYOND = 6
_ERF_POINTS = 32
_STEEPEST = 1e30


@writes(Elementwise)
def _elementwise(op: Elementwise, node: Value, *inputs: Value) -> Value | None:
    writer = {"b": _of_booleans, "f": _of_floats}.get(inputs[-1].dtype.kind, _of_integers)
    if (special := writer(op.function, node, *inputs)) is not None:
        return special
    return standard(_NAMES[op.function], node.type, *inputs) if op.function in _NAMES else None


def _of_booleans(function: str, node: Value, *inputs: Value) -> Value | None:
    if function == "where":
        condition, chosen, otherwise = inputs
        return apply("or", apply("and", condition, chosen), apply("and", apply("not", condition), otherwise))
    return apply("or" if function == "maximum" else "and", *inputs) if function in ("maximum", "minimum") else None


def _of_floats(function: str, node: Value, *inputs: Value) -> Value | None:
    x, y = inputs[0], inputs[-1]
    match function:
        case "maximum" if stored_scalar(y) == 0:
            return standard("Relu", node.type, x)
        case "minimum" if _is_bound(y) and is_standard(x, "Relu"):
            return standard("Clip", node.type, x.inputs[0], as_value(0, x.dtype), y)
        case "minimum" if _is_bound(y) and is_standard(x, "Max") and _is_bound(x.inputs[1]):
            return standard("Clip", node.type, *x.inputs, y)
        case "fmod":
            return standard("Mod", node.type, x, y, fmod=1)
        case "remainder":
            rest = apply("fmod", x, y)
            return where(where(y < 0, rest > 0, rest < 0), rest + y, rest)
        case "atan2":
            return _angle(node, x, y)
        case "tan" if x.dtype == FLOAT64:
            return apply("sin", x) / apply("cos", x)
        case "erf" if x.dtype == FLOAT64:
            return _erf_by_quadrature(x)
    return None


def _angle(node: Value, rise: Value, run: Value) -> Value:
    if stored_scalar(run) == 1:
        return _arctangent(rise)

    def is_negative(x: Value) -> Value:
        return apply("or", x < 0, 1 / x < 0)  # The second is for -0.

    height, width = apply("abs", rise), apply("abs", run)
    # Two zeros, or two infinities, have no ratio.
    slope = where(apply("equal", height, width), cast(height > 0, node.dtype), height / width)
    angle = where(is_negative(run), math.pi - _arctangent(slope), _arctangent(slope))
    return where(is_negative(rise), -angle, angle)


def _arctangent(x: Value) -> Value:
    if x.dtype != FLOAT64:
        return standard("Atan", x.type, x)
    # ONNX Runtime has none in float64. A step of Newton's method restores the precision.
    x = clip(x, -_STEEPEST, _STEEPEST)
    angle = cast(_arctangent(cast(x, FLOAT32)), FLOAT64)
    sine, cosine = apply("sin", angle), apply("cos", angle)
    return angle + (x * cosine - sine) / (cosine + x * sine)


def _is_bound(value: Value) -> bool:
    return (number := stored_scalar(value)) is not None and not math.isnan(number)


def _erf_by_quadrature(x: Value) -> Value:
    """ONNX Runtime has no Erf in float64."""
    points, shares = np.polynomial.legendre.leggauss(_ERF_POINTS)
    x = clip(x, -_ERF_IS_ONE_BEYOND, _ERF_IS_ONE_BEYOND)
    places = unsqueeze(x, [-1]) * constant((points + 1) / 2)
    heights = apply("exp", -(places * places)) * constant(shares / math.sqrt(math.pi))
    return x * reshape(reduce("add", heights, [x.rank]), x.shape)


def _of_integers(function: str, node: Value, *inputs: Value) -> Value | None:
    x, y, dtype = inputs[0], inputs[-1], inputs[-1].dtype
    if function in _BITWISE:
        return standard("Bitwise" + _NAMES[function], node.type, *inputs)
    if function == "abs" and dtype.kind == "u":
        return x
    if function == "power":
        return _integer_power(node, x, y)
    common = common_integer(dtype)
    if dtype != common and (dtype != np.uint64 or function in _SAME_WHEN_WRAPPED):
        return cast(apply(function, *(z if z.dtype == BOOL else cast(z, common) for z in inputs)), node.dtype)
    if function in ("divide", "remainder", "fmod"):
        return _integer_division(function, node, x, y)
    return None


def _integer_division(function: str, node: Value, x: Value, y: Value) -> Value:
    """A divisor of 0, or of -1 under the least integer, stops ONNX Runtime."""
    stored = stored_data(y)
    may_stop = stored is None or bool((stored == 0).any() or (stored == -1).any())
    is_zero = apply("equal", y, 0)
    is_minus_one = apply("equal", y, -1) if y.dtype.kind == "i" else is_zero
    divisor = where(apply("or", is_zero, is_minus_one), 1, y) if may_stop else y
    if function == "remainder":
        return standard("Mod", node.type, x, divisor)
    quotient = standard("Div", node.type, x, divisor)
    if function == "fmod":  # ONNX Runtime's own goes through float64.
        return x - quotient * divisor
    return where(is_zero, 0, where(is_minus_one, -quotient, quotient)) if may_stop else quotient


def _integer_power(node: Value, base: Value, exponent: Value) -> Value:
    """By squaring. ONNX Runtime's Pow goes through float64, and so neither wraps nor is exact."""
    stored, size = stored_data(exponent), apply("abs", exponent)
    largest = np.iinfo(exponent.dtype).max if stored is None else max(map(abs, stored.ravel().tolist()), default=0)
    result, square = broadcast_to(as_value(1, base.dtype), node.shape), base
    for bit in range(min(int(largest), int(np.iinfo(exponent.dtype).max)).bit_length()):
        is_clear = apply("equal", apply("and", size, constant(1 << bit, size.dtype)), 0)
        result, square = where(is_clear, result, result * square), square * square
    is_fraction = apply("and", exponent < 0, apply("not", apply("equal", apply("abs", base), 1)))
    return where(is_fraction, 0, result)


@writes(Cast)
def _cast(op: Cast, node: Value, x: Value) -> Value:
    if x.dtype.kind != "f" or op.dtype.kind not in "iu":
        return standard("Cast", node.type, x, to=op.dtype)
    # ONNX leaves NaN, and numbers out of range, undefined.
    limits = np.iinfo(op.dtype)
    x = cast(x, FLOAT32 if op.dtype.itemsize <= 2 and x.dtype != FLOAT64 else FLOAT64)
    is_exact = op.dtype.itemsize < INT64.itemsize
    top = limits.max if is_exact else float(np.nextafter(float(limits.max), 0))
    is_nan = standard("IsNaN", TensorType(BOOL, x.shape), x)
    result = standard("Cast", node.type, clip(where(is_nan, 0, x), limits.min, top), to=op.dtype)
    return result if is_exact else where(x > top, constant(limits.max, op.dtype), result)


@writes(Bitcast)
def _bitcast(op: Bitcast, node: Value, x: Value) -> Value | None:
    is_change_of_sign = {x.dtype.kind, op.dtype.kind} <= {"i", "u"} and x.dtype.itemsize == op.dtype.itemsize
    return cast(x, op.dtype) if is_change_of_sign or x.dtype == op.dtype else None


@writes(Lookup)
def _lookup(op: Lookup, node: Value, x: Value) -> Value:
    return Take(0)(constant(np.frombuffer(op.table, op.dtype)), cast(x, INT32))
