"""Operators with no inputs, besides constants."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir.dims import Dim
from dunnock.ir.rules import Checker, check_extents
from dunnock.ir.types import INT64, Array, TensorType
from dunnock.ir.values import Op, Primitive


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
