"""The element-wise operators on OpenCL's vectors. Each has the very result of its scalar form."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.backends.opencl.expressions import Term, c_type, literal
from dunnock.ir.dims import Dim
from dunnock.ir.types import BOOL, FLOAT16, FLOAT32, INT32, DType
from dunnock.ir.values import Cast, Elementwise, Op
from dunnock.ops.composites.quantization import Saturate

_OF_FLOATS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "maximum": "select({0}, {1}, ({0} < {1}) | isnan({1}))",
    "minimum": "select({0}, {1}, ({0} > {1}) | isnan({1}))",
    "negative": "-{0}",
    "abs": "fabs({0})",
    "sigmoid": "1.0f / (1.0f + exp(-{0}))",
    **{name: f"{name}({{0}})" for name in ("exp", "tanh", "sqrt", "floor", "rint")},
}
_OF_INTEGERS = {"add": "+", "subtract": "-", "multiply": "*"}


def lanes_for(extent: Dim, most: int = 8) -> int:
    """The widest vector that divides it."""
    return next(n for n in (16, 8, 4, 2, 1) if n <= most and (n == 1 or (isinstance(extent, int) and extent % n == 0)))


def lane(x: Term, number: int) -> Term:
    return Term(f"{x}.s{number:x}", x.dtype) if x.lanes > 1 else x


def joined(parts: Sequence[Term]) -> Term:
    type = c_type(parts[0].dtype, len(parts))
    return Term(f"({type})({', '.join(map(str, parts))})", parts[0].dtype, len(parts)) if len(parts) > 1 else parts[0]


def spread(x: Term, lanes: int) -> Term:
    return x if x.lanes == lanes else Term(f"(({c_type(x.dtype, lanes)})({x}))", x.dtype, lanes)


def converted(x: Term, dtype: DType) -> Term:
    """Of an integer, or of a float that `dtype` holds."""
    return x if x.dtype == dtype else Term(f"convert_{c_type(dtype, x.lanes)}({x})", dtype, x.lanes)


def render(op: Op, operands: Sequence[Term]) -> Term | None:
    """The operands are variables of one width. None where it must be done a lane at a time."""
    x = operands[0]
    if isinstance(op, Cast):
        if (x.dtype, op.dtype) == (FLOAT16, FLOAT32):
            return Term(f"vload_half{x.lanes}(0, (const half *)&{x})", FLOAT32, x.lanes)
        is_plain = x.dtype.kind in "iu" and x.dtype.itemsize <= 4 and op.dtype in (FLOAT32, INT32)
        return converted(x, op.dtype) if is_plain and x.dtype != BOOL else None
    if isinstance(op, Saturate) and x.dtype == FLOAT32:
        shift, low, high = (literal(number, FLOAT32) for number in (op.zero_point, op.low, op.high))
        clipped = Term(f"fmin(fmax(rint({x}) + {shift}, {low}), {high})", FLOAT32, x.lanes)
        return converted(converted(clipped, INT32), op.dtype)
    if isinstance(op, Elementwise) and x.dtype == FLOAT32 and op.function in _OF_FLOATS:
        return Term(_OF_FLOATS[op.function].format(*operands), FLOAT32, x.lanes)
    if isinstance(op, Elementwise) and x.dtype == INT32 and op.function in _OF_INTEGERS:
        a, b = (f"as_u{x.type}({each})" for each in operands)
        return Term(f"as_{x.type}({a} {_OF_INTEGERS[op.function]} {b})", INT32, x.lanes)
    return None
