"""Operators that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.functions import FUNCTIONS
from dunnock.ir.rules import NUMERIC, Checker, check_kind, mismatch
from dunnock.ir.types import INT64, Array, DType, TensorType, kind_of
from dunnock.ir.values import Composite, Primitive, Value, apply, where
from dunnock.ops.primitives.movement import along, reshape
from dunnock.ops.primitives.sources import Iota

Combiner: TypeAlias = Literal["add", "multiply", "maximum", "minimum"]


def identity_of(function: Combiner, dtype: DType) -> Any:
    """What combining no elements gives."""
    if function in ("add", "multiply"):
        return int(function == "multiply")
    if dtype.kind == "b":
        return function == "minimum"
    low, high = (-np.inf, np.inf) if kind_of(dtype) == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if function == "maximum" else high


def _reduced(x: TensorType, axes: tuple[int, ...]) -> TensorType:
    return x.with_shape(tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape)))


@dataclass(frozen=True)
class Reduce(Primitive):
    """The reduced axes stay, with extent 1."""

    function: Combiner
    axes: tuple[int, ...]

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_kind(FUNCTIONS[self.function].kinds, input=x)
        return _reduced(x, self.axes)

    def flops(self, result: TensorType, x: TensorType) -> Dim:
        return x.size

    def evaluate(self, x: Array) -> Array:
        combine: Any = FUNCTIONS[self.function].meaning
        wide = np.float64 if kind_of(x.dtype) == "f" else x.dtype
        with np.errstate(all="ignore"):
            total = combine.reduce(x, self.axes, wide, keepdims=True, initial=identity_of(self.function, x.dtype))
            return np.asarray(total, x.dtype)


@dataclass(frozen=True)
class ArgExtreme(Composite):
    """The position of the largest or smallest element. NaN counts as the extreme."""

    function: Literal["maximum", "minimum"]
    axis: int
    prefer_last: bool = False

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_kind(NUMERIC, input=x)
        if check.fails(dims.at_least(x.shape[self.axis], 1)):
            raise mismatch(f"axis {self.axis} of {x} is empty, so it has no {self.function}")
        return TensorType(INT64, _reduced(x, (self.axis,)).shape)

    def decompose(self, x: Value) -> Value:
        is_extreme = apply("equal", x, reduce(self.function, x, [self.axis]))
        is_extreme = apply("or", is_extreme, apply("not", apply("equal", x, x)))
        positions = along(Iota(x.shape[self.axis])(), self.axis, x.rank)
        pick: Combiner = "maximum" if self.prefer_last else "minimum"
        return reduce(pick, where(is_extreme, positions, identity_of(pick, INT64)), [self.axis])


def reduce(function: Combiner, x: Value, axes: Sequence[int]) -> Value:
    return Reduce(function, tuple(sorted(axes)))(x) if axes else x


def mean(x: Value, axes: Sequence[int]) -> Value:
    return reduce("add", x, axes) / dims.product(x.shape[axis] for axis in axes)


def reduce_all(function: Combiner, x: Value) -> Value:
    """To a scalar."""
    return reshape(reduce(function, x, range(x.rank)), ())
