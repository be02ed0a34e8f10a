"""The operators that are random in training, and fixed outside it."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.ir.dims import Shape
from dunnock.ir.rules import Checker, check_kind, invalid
from dunnock.ir.types import TensorType
from dunnock.ir.values import Composite, Value, constant, where
from dunnock.ops.primitives.movement import broadcast_to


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


@dataclass(frozen=True)
class UniformNoise(Composite):
    """In training, fresh uniform numbers from 0 up to 1. Outside it, ones. Only the type of `like` is read."""

    shape: Shape
    name: str

    def infer(self, check: Checker, like: TensorType) -> TensorType:
        check_kind("f", input=like)
        return like.with_shape(self.shape)

    def decompose(self, like: Value) -> Value:
        return broadcast_to(constant(1, like.dtype), self.shape)


def dropped(x: Value, rate: float, name: str) -> Value:
    """Dropout at any rate from 0 to 1."""
    if rate == 1:
        return where(UniformNoise(x.shape, name)(x) < 1, 0, x)
    return Dropout(rate, name)(x) if rate else x
