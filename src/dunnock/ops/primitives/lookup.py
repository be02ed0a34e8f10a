"""A function of a narrow integer, given as a table."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir.rules import Checker
from dunnock.ir.types import Array, DType, TensorType
from dunnock.ir.values import Pointwise, Value


@dataclass(frozen=True)
class Lookup(Pointwise):
    """`table` holds a result of `dtype` for each bit pattern of the input, in the order of `all_values`."""

    table: bytes
    dtype: DType

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        assert len(self.table) == 256**x.dtype.itemsize * self.dtype.itemsize
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.frombuffer(self.table, self.dtype)[x])  # A negative index lands on its own bit pattern.


def all_values(dtype: DType) -> Array:
    return np.arange(256**dtype.itemsize).astype(dtype)


def look_up(results: Array, x: Value) -> Value:
    return Lookup(results.tobytes(), results.dtype)(x)
