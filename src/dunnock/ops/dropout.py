"""Dropout, which does nothing outside training."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.ir.graph import Checker, Value
from dunnock.ir.types import TensorType
from dunnock.ops.base import Composite, check_kind, invalid


@dataclass(frozen=True)
class Dropout(Composite):
    """In training, zeroes each element with the chance `rate`, and scales up the rest. `name` keeps two masks apart."""

    rate: float
    name: str

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_kind("f", input=x)
        if not 0 <= self.rate < 1:
            raise invalid(f"its rate must be at least 0 and less than 1, but is {self.rate}")
        return x

    def decompose(self, x: Value) -> Value:
        return x
