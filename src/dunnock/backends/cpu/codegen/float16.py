"""float16 and bfloat16 to and from float32.

Where the processor cannot compute in them, vectors hold them as 16-bit integers, and LLVM would turn its own
conversions into calls that do not resolve. These use integer operations there, and never a subnormal float32.
"""

from __future__ import annotations

import numpy as np

from dunnock.backends.cpu.codegen.vectors import Vec, is_machine_float
from dunnock.ir.conversion import EXACT_INTEGERS, INEXACT_BITS
from dunnock.ir.types import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType

_UINT32 = np.dtype(np.uint32)
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_HALF_SIGN, _HALF_INFINITY, _HALF_NAN, _HALF_LEAST_NORMAL = 0x8000, 0x7C00, 0x7E00, 0x0400
_EXTRA_BITS = 13
"""Of float32's fraction over float16's."""
_EXTRA_BIAS = (127 - 15) << 23
_ONE_HALF = 0x3F000000
"""The bits of 0.5, whose last place is worth the least float16."""
_BFLOAT_QUIET = 0x0040


def _bits(x: Vec) -> Vec:
    return x.convert("bitcast", _UINT32)


def to_float32(x: Vec) -> Vec:
    if is_machine_float(x.k, x.dtype):
        return x.convert("fpext", FLOAT32)
    if x.dtype == FLOAT16 and x.k.unit.converts_halves:
        halves = f"<{x.lanes} x half>"
        widened = f"fpext {halves} {x.k.pure(f'bitcast {x} to {halves}')} to <{x.lanes} x float>"
        return Vec(x.k, x.k.pure(widened), FLOAT32, x.lanes)
    bits = x.convert("zext", _UINT32)
    if x.dtype != FLOAT16:
        return bits.apply("shift_left", 16).convert("bitcast", FLOAT32)
    size = bits.apply("and", _HALF_SIGN - 1)
    normal = size.apply("shift_left", _EXTRA_BITS) + _EXTRA_BIAS
    subnormal = _bits(size.convert("sitofp", FLOAT32) * 2.0**-24)
    result = (size < _HALF_INFINITY).choose((size < _HALF_LEAST_NORMAL).choose(subnormal, normal), normal + _EXTRA_BIAS)
    return result.apply("or", bits.apply("and", _HALF_SIGN).apply("shift_left", 16)).convert("bitcast", FLOAT32)


def _shortened(bits: Vec, count: int) -> Vec:
    """Without the last `count` bits: to nearest, ties to even."""
    is_odd = bits.apply("shift_right", count).apply("and", 1)
    return (bits + is_odd + ((1 << (count - 1)) - 1)).apply("shift_right", count)


def from_float32(x: Vec, dtype: DType) -> Vec:
    if is_machine_float(x.k, dtype):
        return x.convert("fptrunc", dtype)
    bits = _bits(x)
    size, top = bits.apply("and", _MAGNITUDE), bits.apply("shift_right", 16)
    is_nan = size > _INFINITY
    if dtype != FLOAT16:
        return is_nan.choose(top.apply("or", _BFLOAT_QUIET), _shortened(bits, 16)).convert("trunc", dtype)
    normal = _shortened(size - _EXTRA_BIAS, _EXTRA_BITS)
    normal = (normal > _HALF_INFINITY).choose(_HALF_INFINITY, normal)
    subnormal = _bits(size.convert("bitcast", FLOAT32) + 0.5) - _ONE_HALF
    is_subnormal = size < (_HALF_LEAST_NORMAL << _EXTRA_BITS) + _EXTRA_BIAS
    result = is_nan.choose(_HALF_NAN, is_subnormal.choose(subnormal, normal))
    return result.apply("or", top.apply("and", _HALF_SIGN)).convert("trunc", dtype)


def rounded_to_odd(x: Vec) -> Vec:
    """A float64 or a wide integer as float32, with the last bit set where any were lost: so no false tie is made."""
    if x.dtype != FLOAT64:
        to_float = "sitofp" if x.dtype.kind == "i" else "uitofp"
        if x.dtype.itemsize == INT64.itemsize:
            lost = x.apply("and", INEXACT_BITS)
            odd = (x - lost).apply("or", (lost + INEXACT_BITS).apply("and", INEXACT_BITS + 1))
            x = (x.convert(to_float, FLOAT64).intrinsic("fabs") < EXACT_INTEGERS).choose(x, odd)
        x = x.convert(to_float, FLOAT64)
    nearest = x.convert("fptrunc", FLOAT32)
    kept, exact = nearest.convert("fpext", FLOAT64).intrinsic("fabs"), x.intrinsic("fabs")
    overshoots, is_inexact = exact < kept, (exact < kept).apply("or", kept < exact)
    toward_zero = nearest.convert("bitcast", INT32) - overshoots.convert("zext", INT32)
    return toward_zero.apply("or", is_inexact.convert("zext", INT32)).convert("bitcast", FLOAT32)
