"""Reading the same bytes as another type, which is also how complex numbers are taken apart and put together."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir.dims import Sizes
from dunnock.ir.rules import Checker, invalid
from dunnock.ir.types import BOOL, FLOAT32, UINT8, Array, DType, TensorType, bit_width
from dunnock.ir.values import Primitive, Value, apply, cast
from dunnock.ops.primitives.movement import BroadcastTo, Concat, Reshape, Slice, Transpose, narrow, reshape, unsqueeze

COMPLEX64 = np.dtype(np.complex64)


@dataclass(frozen=True)
class Bitcast(Primitive):
    """A narrower type gains a last axis for the parts of each element, and a wider one loses it."""

    dtype: DType

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        old, new = x.dtype.itemsize, self.dtype.itemsize
        if old >= new:
            return TensorType(self.dtype, (*x.shape, old // new) if old > new else x.shape)
        if x.shape[-1:] != (new // old,):
            raise invalid(f"to be read as {self.dtype}, {x} needs a last axis of {new // old}")
        return TensorType(self.dtype, x.shape[:-1])

    def evaluate(self, x: Array) -> Array:
        shape = Sizes({}).shape(self.infer(Checker(), TensorType(x.dtype, x.shape)).shape)
        return np.ravel(x).view(self.dtype).reshape(shape)


def same_bits(x: Value, dtype: DType) -> Value:
    """`x` read as another type of its width."""
    if x.dtype == dtype or (x.dtype.kind in "biu" and dtype.kind in "biu"):
        return cast(x, dtype)
    if dtype == BOOL:  # It may hold only 0 and 1.
        return cast(Bitcast(UINT8)(x), BOOL)
    if bit_width(dtype) < 8:  # The spare bits of a byte mean nothing to one type, but would to another.
        x = apply("and", Bitcast(UINT8)(x), 2 ** bit_width(dtype) - 1)
    return Bitcast(dtype)(x)


def complex_from(real: Value, imaginary: Value) -> Value:
    return Bitcast(COMPLEX64)(Concat(real.rank)(unsqueeze(real, [-1]), unsqueeze(imaginary, [-1])))


def complex_parts(x: Value) -> tuple[Value, Value]:
    """Looks back through moves to where `x` was put together, so that complex tensors seldom have to exist."""
    if x.dtype != COMPLEX64:
        raise invalid(f"its input must be complex64, but is {x.type}")
    if isinstance(x.op, Reshape | Transpose | Slice | BroadcastTo | Concat):
        real, imaginary = (x.op(*parts) for parts in zip(*map(complex_parts, x.inputs)))
        return real, imaginary
    pairs = x.inputs[0] if isinstance(x.op, Bitcast) and x.inputs[0].dtype == FLOAT32 else Bitcast(FLOAT32)(x)
    real, imaginary = (reshape(narrow(pairs, x.rank, part, 1), x.shape) for part in (0, 1))
    return real, imaginary
