"""The primitives that gradients need, and inference does not."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.rules import Checker
from dunnock.ir.types import INT32, UINT8, Array, TensorType
from dunnock.ir.values import Primitive
from dunnock.ops.primitives.movement import Movement
from dunnock.ops.window import Window, border, slide, tap_count, tap_ranges, taps


@dataclass(frozen=True)
class OptimizationBarrier(Movement):
    """`x` itself. What is computed from it is not merged with the same work under another `tag`, and so is redone."""

    tag: Hashable

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return x


@dataclass(frozen=True)
class ConvWeightGradient(Primitive):
    """The gradient of a convolution's weights, from its input and the gradient of its result."""

    window: Window
    groups: int

    def infer(self, check: Checker, x: TensorType, gradient: TensorType) -> TensorType:
        return x.with_shape((*(axis.size for axis in self.window), x.shape[-1] // self.groups, gradient.shape[-1]))

    def flops(self, result: TensorType, x: TensorType, gradient: TensorType) -> Dim:
        return 2 * result.size * dims.product(gradient.shape[:-1])

    def evaluate(self, x: Array, gradient: Array) -> Array:
        depth, filters, count = x.shape[-1] // self.groups, gradient.shape[-1], math.prod(gradient.shape[:-1])
        result = np.empty((*(axis.size for axis in self.window), depth, filters), x.dtype)
        columns = gradient.reshape(count, self.groups, filters // self.groups).swapaxes(0, 1)
        with np.errstate(all="ignore"):
            for tap, under in taps(self.window, x, 0):
                rows = under.reshape(count, self.groups, depth).transpose(1, 2, 0)
                result[tap] = (rows @ columns).swapaxes(0, 1).reshape(depth, filters)
        return result


@dataclass(frozen=True)
class PoolChoice(Primitive):
    """The number of the tap at which each window first has its maximum. NaN counts as the largest."""

    window: Window

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        dtype = UINT8 if tap_count(self.window) <= 256 else INT32
        return TensorType(dtype, (*slide(check, self.window, x), x.shape[-1]))

    def evaluate(self, x: Array) -> Array:
        choices = np.stack([under for _, under in taps(self.window, x, -np.inf)]).argmax(0)
        return np.asarray(choices, self.infer(Checker(), TensorType(x.dtype, x.shape)).dtype)


@dataclass(frozen=True)
class Unpool(Primitive):
    """Adds each element to all of its window, or given the choices of `PoolChoice`, to the chosen tap."""

    window: Window
    shape: Shape

    def infer(self, check: Checker, gradient: TensorType, *choices: TensorType) -> TensorType:
        return gradient.with_shape(self.shape)

    def evaluate(self, gradient: Array, *choices: Array) -> Array:
        pad = border(self.window)
        padded = pad.evaluate(np.zeros(dims.Sizes({}).shape(self.shape), gradient.dtype), np.zeros(()))
        for number, (_, ranges) in enumerate(tap_ranges(self.window, padded.shape)):
            padded[ranges] += np.where(choices[0] == number, gradient, 0) if choices else gradient
        return padded[tuple(slice(start, start + extent) for start, extent in zip(pad.before, self.shape))]
