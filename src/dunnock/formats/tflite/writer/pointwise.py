"""Element-wise operators, in the types and ranks that LiteRT has kernels for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from dunnock.formats.tflite.writer.builtin import builtin, unwritable, writes
from dunnock.ir import dims
from dunnock.ir.types import BOOL, FLOAT32, INT32, INT64, DType
from dunnock.ir.values import Cast, Elementwise, Value, apply, cast, clip, constant, is_call, scalar_of, where
from dunnock.ops.composites.quantization import Saturate
from dunnock.ops.intervals import Intervals
from dunnock.ops.primitives.bits import Bitcast
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.lookup import Lookup
from dunnock.ops.primitives.movement import broadcast_to, reshape
from dunnock.passes.idioms import Activation

_FLOAT, _NARROW, _ALL = (FLOAT32,), (FLOAT32, INT32), (FLOAT32, INT32, INT64)
_KERNELS: dict[str, tuple[str, tuple[DType, ...]]] = {
    "add": ("ADD", _ALL),
    "subtract": ("SUB", _ALL),
    "multiply": ("MUL", _ALL),
    "divide": ("DIV", _NARROW),
    "remainder": ("FLOOR_MOD", _ALL),
    "power": ("POW", _FLOAT),
    "negative": ("NEG", _ALL),
    "abs": ("ABS", _FLOAT),
    "sigmoid": ("LOGISTIC", _FLOAT),
    "rint": ("ROUND", _FLOAT),
    "xor": ("BITWISE_XOR", (INT32,)),
    "equal": ("EQUAL", (*_ALL, BOOL)),
    "where": ("SELECT_V2", (*_ALL, BOOL)),
    **{name: (name.upper(), _ALL) for name in ("maximum", "minimum", "less", "less_equal")},
    **{name: (name.upper(), _FLOAT) for name in ("atan2", "sqrt", "exp", "log", "tanh", "floor", "ceil", "sin", "cos")},
}
_LOGICAL = {
    **dict.fromkeys(("and", "minimum"), "LOGICAL_AND"),
    **dict.fromkeys(("or", "maximum"), "LOGICAL_OR"),
    "not": "LOGICAL_NOT",
    "xor": "NOT_EQUAL",
}
_SAME_SHAPES_ONLY = ("ATAN2",)
_MOST_BROADCAST_AXES = 4
_CLAMPS = {(0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
_ERF_SATURATES = 4
_ERF_TERMS = 14


def _erf(x: Value) -> Value:
    """By way of GELU, which is x * (1 + erf(x / sqrt(2))) / 2. Near 0, where that cancels, by its Taylor series."""
    x = clip(x, -_ERF_SATURATES, _ERF_SATURATES)
    size = apply("maximum", apply("abs", x), 1)
    far = Activation("gelu")(size * math.sqrt(2)) * math.sqrt(2) / size - 1
    factors = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(_ERF_TERMS)]
    near = functools.reduce(lambda total, factor: total * (x * x) + factor, factors[::-1], constant(0, FLOAT32)) * x
    return where(apply("abs", x) < 1, near, where(x < 0, -far, far))


def _fmod(a: Value, b: Value) -> Value:
    size = apply("remainder", apply("abs", a), apply("abs", b))
    return where(a < 0, -size, size)


_SPELLED: dict[str, Callable[..., Value]] = {
    "abs": lambda x: apply("maximum", x, -x),
    "erf": _erf,
    "fmod": _fmod,
    "not": lambda x: -1 - x,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
}


def _broadcasting(name: str, node: Value, *operands: Value) -> Value:
    spread = [x for x in operands if x.shape != node.shape]
    if spread and name in _SAME_SHAPES_ONLY:
        return builtin(name, node.type, *(broadcast_to(x, node.shape) for x in operands))
    if node.rank <= _MOST_BROADCAST_AXES or not spread:
        return builtin(name, node.type, *operands)
    flat = (
        reshape(x, ()) if x.type.size == 1 else reshape(broadcast_to(x, node.shape), [node.type.size]) for x in operands
    )
    return reshape(builtin(name, node.type.with_shape((node.type.size,)), *flat), node.shape)


def in_int32(*operands: Value) -> list[Value]:
    """For an operator that has no kernel for their type, if their values are sure to fit."""
    for x in operands:
        if x.dtype.kind not in "iu":
            raise unwritable(f"which has no {x.dtype} kernel for it")
        low, high = Intervals()(x)
        fits = low is not None and high is not None and -(2**31) <= dims.bounds(low)[0] <= dims.bounds(high)[1] < 2**31
        if x.dtype.itemsize >= INT32.itemsize and x.dtype != INT32 and not fits:
            raise unwritable(f"which has no {x.dtype} kernel for it", "cast its inputs to int32, or save it as ONNX")
    return [cast(x, INT32) for x in operands]


@writes(Elementwise)
def _elementwise(op: Elementwise, node: Value, *inputs: Value) -> Value:
    dtype = inputs[-1].dtype
    if dtype == BOOL and op.function in _LOGICAL:
        return _broadcasting(_LOGICAL[op.function], node, *inputs)
    name, dtypes = _KERNELS.get(op.function, ("", ()))
    if dtype in dtypes:
        return _broadcasting(name, node, *inputs)
    if dtype in _ALL and op.function in _SPELLED:
        return _SPELLED[op.function](*inputs)
    if dtype.kind == "f" or dtype == INT32:
        raise unwritable(f"which has no {dtype} kernel for its {op.function!r}")
    conditions = inputs[:1] if op.function == "where" else ()
    return cast(op(*conditions, *in_int32(*inputs[len(conditions) :])), node.dtype)


@writes(Cast)
def _cast(op: Cast, node: Value, x: Value) -> Value:
    if x.dtype.kind == "f" and op.dtype.kind in "iu":  # C++ leaves undefined what does not fit.
        limits = np.iinfo(op.dtype)
        highest = np.float32(limits.max)
        highest = highest if int(highest) <= limits.max else np.nextafter(highest, np.float32(0))
        x = cast(x, FLOAT32)
        x = where(apply("equal", x, x), clip(x, limits.min, float(highest)), 0)
    return builtin("CAST", node.type, x)


@writes(Bitcast)
def _bitcast(op: Bitcast, node: Value, x: Value) -> Value:
    return builtin("BITCAST", node.type, x)


@writes(Saturate)
def _saturate(op: Saturate, node: Value, x: Value) -> Value:
    shifted = apply("rint", x) + op.zero_point if op.zero_point else apply("rint", x)
    return builtin("CAST", node.type, clip(where(apply("equal", x, x), shifted, op.low), op.low, op.high))


@writes(Lookup)
def _lookup(op: Lookup, node: Value, x: Value) -> Value:
    return Take(0)(constant(np.frombuffer(op.table, op.dtype)), cast(x, INT32))


@writes(Activation)
def _activation(op: Activation, node: Value, x: Value) -> Value:
    if op.name == "leaky_relu":
        return builtin("LEAKY_RELU", node.type, x, alpha=op.slope)
    if op.name == "hard_swish":
        return builtin("HARD_SWISH", node.type, x)
    return builtin("GELU", node.type, x, approximate=op.name == "tanh_gelu")


def _with_number(node: Value, function: str) -> tuple[Value, float] | None:
    for x, other in (node.inputs, node.inputs[::-1]) if is_call(node, function) and node.dtype == FLOAT32 else ():
        if (number := scalar_of(other)) is not None and x.shape == node.shape:
            return x, number
    return None


def find_clamp(node: Value) -> Value | None:
    """Those with two bounds. A ReLU alone is found after them."""
    for outer, inner in (("minimum", "maximum"), ("maximum", "minimum")):
        if (last := _with_number(node, outer)) and (first := _with_number(last[0], inner)):
            bounds = {outer: last[1], inner: first[1]}
            name = _CLAMPS.get((bounds["maximum"], bounds["minimum"]))  # type: ignore[arg-type]
            return None if name is None else builtin(name, node.type, first[0])
    return None


def find_relu(node: Value) -> Value | None:
    found = _with_number(node, "maximum")
    return builtin("RELU", node.type, found[0]) if found and found[1] == 0 else None


def find_prelu(node: Value) -> Value | None:
    if not is_call(node, "where") or node.dtype != FLOAT32 or node.rank > _MOST_BROADCAST_AXES:
        return None
    condition, scaled, x = node.inputs
    is_below_zero = is_call(condition, "less") and condition.inputs[0] is x and scalar_of(condition.inputs[1]) == 0
    if is_below_zero and is_call(scaled, "multiply") and scaled.inputs[0] is x and x.shape == node.shape:
        return builtin("PRELU", node.type, *scaled.inputs)
    return None


def find_rsqrt(node: Value) -> Value | None:
    if not is_call(node, "divide") or node.dtype != FLOAT32:
        return None
    x, divisor = node.inputs
    if scalar_of(x) == 1 and is_call(divisor, "sqrt") and divisor.shape == node.shape:
        return builtin("RSQRT", node.type, *divisor.inputs)
    return None
