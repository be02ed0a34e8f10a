"""The element-wise operators as OpenCL C, each with exactly its NumPy meaning at the edges.

A boolean is a uchar of 0 or 1, and float16 and bfloat16 are their bits in a ushort.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir.functions import FUNCTIONS
from dunnock.ir.types import BOOL, FLOAT16, FLOAT32, DType, is_half
from dunnock.ops.composites.quantization import Saturate

PRELUDE = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#ifdef HAS_FMA
#define MAD fma
#define EXACT_MAD fma
#else
#define MAD mad
#define EXACT_MAD(a, b, c) ((a) * (b) + (c))
#endif
float from_half(ushort bits) { return vload_half(0, (const half *)&bits); }
ushort to_half(float x) { ushort bits; vstore_half_rte(x, 0, (half *)&bits); return bits; }
ushort to_bfloat(float x) {
  const uint bits = as_uint(x);
  return isnan(x) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
float quotient(float a, float b) {
  const float q = a / b;
#ifdef DIVIDES_ROUGHLY
  const float mended = q + fma(-q, b, a) / b;
  return isnormal(mended) ? mended : q;
#else
  return q;
#endif
}
"""
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_SIGNS = {"add": "+", "subtract": "-", "multiply": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"equal": "==", "less": "<", "less_equal": "<="}


def c_type(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind == "f" and not is_half(dtype):
        scalar = "float" if dtype == FLOAT32 else "double"
    else:
        scalar = "u" * (dtype.kind != "i") + _INTEGERS[dtype.itemsize]
    return f"{scalar}{lanes}" if lanes > 1 else scalar


@dataclass(frozen=True)
class Term:
    text: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return c_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return self.text


def literal(number: object, dtype: DType) -> Term:
    bits = np.asarray(number, dtype).view(f"u{dtype.itemsize}")
    return Term(f"as_{c_type(dtype)}(({c_type(bits.dtype)}){int(bits):#x}{'UL' if dtype.itemsize == 8 else ''})", dtype)


def _wrapping(x: Term) -> str:
    """Signed overflow is undefined in C."""
    return str(x) if x.dtype.kind == "f" else f"({'ulong' if x.dtype.itemsize == 8 else 'uint'}){x}"


def _integer_division(function: str, a: Term, b: Term) -> str:
    by_minus_one = f"{b} == -1 ? {f'0 - {_wrapping(a)}' if function == 'divide' else 0} : " * (a.dtype.kind == "i")
    return f"{b} == 0 ? 0 : {by_minus_one}{a} {'/' if function == 'divide' else '%'} {b}"


def _call(function: str, *operands: Term) -> str:
    """An element-wise function in OpenCL C. The cases are where C differs from NumPy in meaning or in name."""
    a = operands[0]
    b = operands[-1]
    is_float = operands[-1].dtype.kind == "f"
    match function:
        case _ if function in _SIGNS:
            return f"{_wrapping(a)} {_SIGNS[function]} {_wrapping(b)}"
        case _ if function in _COMPARISONS:
            return f"{a} {_COMPARISONS[function]} {b}"
        case "maximum" | "minimum":
            or_nan = f" || isnan({b})" if is_float else ""
            return f"{a} {'<' if function == 'maximum' else '>'} {b}{or_nan} ? {b} : {a}"
        case "divide" | "fmod" if not is_float:
            return _integer_division(function, a, b)
        case "divide":
            return f"quotient({a}, {b})" if a.dtype == FLOAT32 else f"{a} / {b}"
        case "remainder":
            rest = call("fmod", a, b)
            return f"{rest} != 0 && ({rest} < 0) != ({b} < 0) ? {rest} + {b} : {rest}"
        case "negative":
            return f"-{a}" if is_float else f"0 - {_wrapping(a)}"
        case "abs":
            return f"{'fabs' if is_float else 'abs'}({a})"
        case "sigmoid":
            return f"1 / (1 + exp(-{a}))"
        case "not":
            return f"{'!' if a.dtype == BOOL else '~'}{a}"
        case "where":
            return f"{a} ? {operands[1]} : {b}"
    return f"{'pow' if function == 'power' else function}({', '.join(map(str, operands))})"


def call(function: str, *operands: Term) -> Term:
    dtype = BOOL if FUNCTIONS[function].compares else operands[-1].dtype
    return Term(f"({c_type(dtype)})({_call(function, *operands)})", dtype)


def _rounded_to_odd(x: Term) -> str:
    """As a float, with the last bit set where any were lost, so that rounding again meets no false tie."""
    if x.dtype == FLOAT32 or x.dtype.itemsize < FLOAT32.itemsize:
        return f"(float){x}"
    return f"as_float(as_uint(convert_float_rtz({x})) | (convert_float_rtp({x}) != convert_float_rtn({x})))"


def cast(x: Term, dtype: DType) -> Term:
    if x.dtype == dtype:
        return x
    if is_half(x.dtype):
        return cast(Term(f"from_half({x})" if x.dtype == FLOAT16 else f"as_float((uint){x} << 16)", FLOAT32), dtype)
    if is_half(dtype):
        return Term(f"{'to_half' if dtype == FLOAT16 else 'to_bfloat'}({_rounded_to_odd(x)})", dtype)
    if dtype == BOOL:
        return Term(f"(uchar)({x} != 0)", dtype)
    if x.dtype.kind == "f" and dtype.kind != "f":
        # Drivers differ at the edges of convert_T_sat.
        limits = np.iinfo(dtype)
        high, low = (f"{literal(n, x.dtype)} ? {literal(n, dtype)}" for n in (limits.max, limits.min))
        whole = f"({c_type(dtype) if dtype.itemsize > 2 else 'int'}){x}"  # Rusticl 22.3 cannot cast straight to char.
        return Term(f"({c_type(dtype)})(isnan({x}) ? 0 : {x} >= {high} : {x} <= {low} : {whole})", dtype)
    return Term(f"({c_type(dtype)}){x}", dtype)


def saturate(x: Term, op: Saturate) -> Term:
    shift, low, high = (literal(number, FLOAT32) for number in (op.zero_point, op.low, op.high))
    return Term(f"({c_type(op.dtype)})(int)fmin(fmax(rint({x}) + {shift}, {low}), {high})", op.dtype)


def multiply_add(a: Term, b: Term, total: object, *, is_exact: bool = False) -> str:
    """Of float32, or of small integers into an int32. `a` may be a scalar where the others are vectors.

    `is_exact` is for floats that hold integers, since OpenCL's `mad` may lose any number of digits.
    """
    if a.dtype == FLOAT32:
        return f"{'EXACT_' * is_exact}MAD(({b.type})({a}), {b}, {total})"
    return f"as_{b.type}(as_u{b.type}({total}) + as_u{b.type}({a} * {b}))"
