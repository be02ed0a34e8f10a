"""The element-wise operators on vectors, each with exactly its NumPy meaning at the edges."""

from __future__ import annotations

import numpy as np

from dunnock.backends.cpu.codegen import float16, neon, transcendental
from dunnock.backends.cpu.codegen.memory import embedded
from dunnock.backends.cpu.codegen.vectors import Vec, from_lanes, is_machine_float, scalar_type
from dunnock.ir.types import FLOAT16, FLOAT32, INT32, DType, is_half
from dunnock.ir.values import Cast, Elementwise, Pointwise
from dunnock.ops.composites.quantization import Saturate
from dunnock.ops.primitives.lookup import Lookup

_GENERATED = {name: getattr(transcendental, name) for name in ("exp", "log", "erf", "tanh")}
_FROM_LIBM = {*_GENERATED, "sin", "cos", "tan", "atan2", "power"}
_COSTLY = {*_FROM_LIBM, "sigmoid", "fmod", "remainder"}


def _libm(function: str, *operands: Vec) -> Vec:
    k, dtype = operands[0].k, operands[0].dtype
    type, name = scalar_type(k, dtype), {"power": "pow"}.get(function, function) + ("f" if dtype == FLOAT32 else "")
    results = [k.call(type, name, *((type, x.lane(lane)) for x in operands)) for lane in range(k.lanes)]
    return from_lanes(k, results, dtype)


def _extreme(function: str, a: Vec, b: Vec) -> Vec:
    if a.k.unit.is_neon and a.dtype.kind == "f":
        return a.intrinsic(function, b)
    # Written so that, where `b` is a number, it becomes the one instruction that keeps a NaN in `a`.
    result = (a < b if function == "maximum" else b < a).choose(b, a)
    return b.apply("unequal", b).choose(b, result) if a.dtype.kind == "f" else result


def _integer_division(function: str, a: Vec, b: Vec) -> Vec:
    """The machine traps on a divisor of 0, and on the least integer over -1."""
    is_zero = b.apply("equal", 0)
    divisor = is_zero.choose(1, b)
    if a.dtype.kind == "i":
        negates = b.apply("equal", -1)
        a, divisor = negates.choose(-a, a), negates.choose(1, divisor)
    return is_zero.choose(0, a.apply(function, divisor))


def _remainder(a: Vec, b: Vec) -> Vec:
    """With the sign of the divisor."""
    rest = call("fmod", a, b)
    is_opposite = (rest < 0).apply("xor", b < 0).apply("and", rest.apply("unequal", 0))
    return is_opposite.choose(rest + b, rest)


def call(function: str, *operands: Vec) -> Vec:
    """One element-wise function. What has no case of its own is a single LLVM instruction on two operands."""
    x = operands[0]
    is_float = operands[-1].dtype.kind == "f"
    match function:
        case _ if function in _GENERATED and x.dtype == FLOAT32:
            return _GENERATED[function](x)  # type: ignore[no-any-return]
        case _ if function in _FROM_LIBM:
            return _libm(function, *operands)
        case "sigmoid":
            return x.like(1) / (call("exp", -x) + 1)
        case "sqrt" | "floor" | "ceil" | "rint":
            return x.intrinsic(function)
        case "maximum" | "minimum":
            return _extreme(function, *operands)
        case "divide" | "fmod" if not is_float:
            return _integer_division(function, *operands)
        case "remainder":
            return _remainder(*operands)
        case "negative":
            return -x
        case "abs":
            return x.intrinsic("fabs") if is_float else (x < 0).choose(-x, x)
        case "not":
            return x.apply("xor", np.invert(np.zeros((), x.dtype)).item())
        case "where":
            return x.choose(operands[1], operands[2])
    return x.apply(function, operands[1])


def _saturate(x: Vec, dtype: DType) -> Vec:
    """LLVM has an intrinsic for this, but splits it into scalars on x86."""
    limits = np.iinfo(dtype)
    is_high, is_low = x.like(limits.max) <= x, x <= limits.min
    outside = is_high.apply("or", is_low).apply("or", x.apply("unequal", x))
    converted = outside.choose(0, x).convert("fptosi" if dtype.kind == "i" else "fptoui", dtype)
    return is_high.choose(limits.max, is_low.choose(limits.min, converted))


def cast(x: Vec, dtype: DType) -> Vec:
    source, widens = x.dtype.kind, x.dtype.itemsize < dtype.itemsize
    if x.dtype == dtype:
        return x
    if is_half(x.dtype):
        return cast(float16.to_float32(x), dtype)
    if is_half(dtype):
        is_exact = x.dtype == FLOAT32 or x.dtype.itemsize < FLOAT32.itemsize
        return float16.from_float32(cast(x, FLOAT32) if is_exact else float16.rounded_to_odd(x), dtype)
    if dtype.kind == "b":
        return x.apply("unequal", 0)
    if source == "f":
        return x.convert("fpext" if widens else "fptrunc", dtype) if dtype.kind == "f" else _saturate(x, dtype)
    if dtype.kind == "f":
        return x.convert("sitofp" if source == "i" else "uitofp", dtype)
    if widens or source == "b":
        return x.convert("sext" if source == "i" else "zext", dtype)
    return x.convert("bitcast" if x.dtype.itemsize == dtype.itemsize else "trunc", dtype)


def _round_and_clamp(x: Vec, op: Saturate) -> Vec:
    if x.k.unit.converts_quickly and neon.saturates(op):
        return neon.round_and_clamp(x, op)
    low, high = op.low - op.zero_point, op.high - op.zero_point
    if x.k.unit.is_neon:
        x = x.intrinsic("maximumnum", low).intrinsic("minimumnum", high)
    else:
        x = (x > low).choose(x, x.like(low))
        x = (x < high).choose(x, x.like(high))
    if max(abs(low), abs(high)) >= transcendental.ROUNDER / 4:
        return cast(x.intrinsic("rint") + op.zero_point, op.dtype)
    # The sum's low bits are the rounded number. An even zero point can ride along, and leaves ties as they were.
    odd = op.zero_point % 2
    rounded = (x + (transcendental.ROUNDER + op.zero_point - odd)).convert("bitcast", INT32)
    return (rounded + odd).convert("trunc", op.dtype)


def _look_up(x: Vec, op: Lookup) -> Vec:
    k, table = x.k, embedded(x.k, np.frombuffer(op.table, op.dtype))
    places = (k.integer(k.pure(f"zext {scalar_type(k, x.dtype)} {x.lane(lane)} to i64")) for lane in range(k.lanes))
    return from_lanes(k, [(table + place).scalar() for place in places], op.dtype)


def is_costly(op: Pointwise) -> bool:
    """Whether its code is too long to repeat for every vector of a register tile."""
    if isinstance(op, Cast):
        return op.dtype == FLOAT16
    return isinstance(op, Lookup) or (isinstance(op, Elementwise) and op.function in _COSTLY)


def render(op: Pointwise, *operands: Vec) -> Vec:
    if isinstance(op, Cast):
        return cast(operands[0], op.dtype)
    if isinstance(op, Saturate):
        return _round_and_clamp(operands[0], op)
    if isinstance(op, Lookup):
        return _look_up(operands[0], op)
    last = operands[-1]
    assert isinstance(op, Elementwise) and (is_machine_float(last.k, last.dtype) or not is_half(last.dtype))
    return call(op.function, *operands)
