"""Operators that rescale values by statistics."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.ir import dims
from dunnock.ir.rules import Checker, check_kind, mismatch
from dunnock.ir.types import TensorType
from dunnock.ir.values import Composite, Value, apply, cast
from dunnock.ops.primitives.movement import along, reshape
from dunnock.ops.primitives.pooling import Pool
from dunnock.ops.primitives.reduction import mean, reduce
from dunnock.ops.window import WindowAxis


@dataclass(frozen=True)
class Softmax(Composite):
    axis: int

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_kind("f", input=x)
        return x

    def decompose(self, x: Value) -> Value:
        powers = apply("exp", x - reduce("maximum", x, [self.axis]))
        return powers / reduce("add", powers, [self.axis])


@dataclass(frozen=True)
class Standardize(Composite):
    """Subtract the mean over `axes` and divide by the deviation: layer, instance and group norm before their gain."""

    axes: tuple[int, ...]
    epsilon: float

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_kind("f", input=x)
        return x

    def decompose(self, x: Value) -> Value:
        centered = x - mean(x, self.axes)
        return centered / apply("sqrt", mean(centered * centered, self.axes) + self.epsilon)


@dataclass(frozen=True)
class BatchNorm(Composite):
    """Normalise the channels on `axis` by stored statistics. The inputs are x, gain, bias, mean and variance.

    In training, each step keeps `momentum` of the stored statistics, and takes the rest from the batch.
    """

    axis: int
    epsilon: float
    momentum: float = 0.9
    stores_unbiased_variance: bool = True

    def infer(self, check: Checker, x: TensorType, *parameters: TensorType) -> TensorType:
        check_kind("f", input=x)
        for name, parameter in zip(("scale", "bias", "mean", "variance"), parameters):
            if parameter.rank != 1 or check.fails(dims.equal(parameter.shape[0], x.shape[self.axis])):
                raise mismatch(f"its {name} is {parameter}, but its input has {x.shape[self.axis]} channels")
        return x

    def decompose(self, x: Value, *parameters: Value) -> Value:
        gain, bias, center, variance = (along(cast(value, x.dtype), self.axis, x.rank) for value in parameters)
        return (x - center) * (gain / apply("sqrt", variance + self.epsilon)) + bias


def sum_of_neighbours(x: Value, size: int) -> Value:
    """Over a window of the last axis, which becomes the one spatial axis of a pool."""
    rows = reshape(x, [dims.product(x.shape[:-1]), x.shape[-1], 1])
    return reshape(Pool("add", (WindowAxis(size, before=(size - 1) // 2, after=size // 2),))(rows), x.shape)
