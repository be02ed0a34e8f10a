"""The matrix product."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.rules import NUMERIC, Checker, broadcast_shapes, check_kind, check_same_dtype, invalid, mismatch
from dunnock.ir.types import FLOAT64, INT8, INT32, INT64, UINT8, Array, TensorType
from dunnock.ir.values import Primitive, Value
from dunnock.ops.primitives.movement import reshape, unsqueeze


@dataclass(frozen=True)
class MatMul(Primitive):
    """[..., rows, depth] by [..., depth, columns]. The leading axes broadcast.

    uint8 by int8 gives exact int32 sums, with `zero_point` taken from each element on the left.
    """

    zero_point: int = 0

    def infer(self, check: Checker, a: TensorType, b: TensorType) -> TensorType:
        is_quantized = (a.dtype, b.dtype) == (UINT8, INT8)
        if not is_quantized:
            check_same_dtype(a, b)
        check_kind(NUMERIC, input=a)
        if min(a.rank, b.rank) < 2:
            raise invalid(f"{a} and {b} must both be matrices")
        if check.fails(dims.equal(a.shape[-1], b.shape[-2])):
            raise mismatch(f"{a} has {a.shape[-1]} columns, but {b} has {b.shape[-2]} rows")
        shape = (*broadcast_shapes(check, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        return TensorType(INT32 if is_quantized else a.dtype, shape)

    def flops(self, result: TensorType, a: TensorType, b: TensorType) -> Dim:
        return 2 * result.size * a.shape[-1]

    def evaluate(self, a: Array, b: Array) -> Array:
        if a.dtype != b.dtype:
            return wrapped(self.evaluate(a.astype(FLOAT64) - self.zero_point, b.astype(FLOAT64)))
        with np.errstate(all="ignore"):
            return np.asarray(np.matmul(a, b))


def wrapped(sums: Array) -> Array:
    """Integer sums, which float64 holds exactly and multiplies quickly, as a 32-bit register would have them."""
    return sums.astype(INT64).astype(INT32)


def matmul(a: Value, b: Value) -> Value:
    """As in NumPy: a vector is a single row on the left, and a single column on the right."""
    result = MatMul()(unsqueeze(a, [0]) if a.rank == 1 else a, unsqueeze(b, [1]) if b.rank == 1 else b)
    *batch, rows, columns = result.shape
    return reshape(result, [*batch, *([rows] if a.rank > 1 else []), *([columns] if b.rank > 1 else [])])
