"""Operators with no inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.graph import Checker, Op, Value
from dunnock.ir.limits import check_numbers
from dunnock.ir.types import INT64, Array, DType, TensorType
from dunnock.ops.base import Primitive, check_extents


@dataclass(frozen=True)
class Input(Op):
    name: str
    type: TensorType

    def infer(self, check: Checker) -> TensorType:
        return self.type


@dataclass(frozen=True)
class State(Input):
    """An input that the graph's `output` overwrites."""

    output: str

    def updated_by(self) -> str:
        return self.output


class Constant(Primitive):
    """Read-only data. `name` is set for a weight of the user's file."""

    data: Array
    name: str | None

    def __init__(self, data: Array, name: str | None = None) -> None:
        self.data = data.view()
        self.data.flags.writeable = False
        self.name = name

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.data, self.name)

    def infer(self, check: Checker) -> TensorType:
        return TensorType(self.data.dtype, self.data.shape)

    def evaluate(self) -> Array:
        return self.data


@dataclass(frozen=True)
class Extents(Primitive):
    """A small tensor of numbers that follow from the input shapes."""

    values: tuple[Dim, ...]
    shape: tuple[int, ...]
    dtype: DType = INT64

    def infer(self, check: Checker) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def evaluate(self) -> Array:
        check_numbers(self.values)
        return np.array(self.values).astype(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, ..., count - 1."""

    count: Dim

    def infer(self, check: Checker) -> TensorType:
        check_extents(check, (self.count,))
        return TensorType(INT64, (self.count,))

    def evaluate(self) -> Array:
        assert isinstance(self.count, int)
        return np.arange(self.count, dtype=INT64)


def constant(data: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Value:
    return Constant(np.asarray(data, dtype))()


def extents(values: tuple[Dim, ...], shape: tuple[int, ...], dtype: DType = INT64) -> Value:
    op = Extents(values, shape, dtype)
    return constant(op.evaluate()) if dims.is_static(values) else op()


def data_of(value: Value) -> Array | None:
    return value.op.data if isinstance(value.op, Constant) else None


def scalar_of(value: Value) -> Any:
    """The one element of a constant, or None for any other value."""
    data = data_of(value)
    return data.item() if data is not None and data.size == 1 else None
