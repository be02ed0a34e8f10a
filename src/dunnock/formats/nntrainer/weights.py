"""What a layer declares of a weight, and its first values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from dunnock.ir.types import FLOAT32, Array

FAMILIES = ("lecun", "xavier", "he")
INITIALIZERS = ("zeros", "ones", "none", *(f"{family}_{law}" for family in FAMILIES for law in ("normal", "uniform")))


@dataclass(frozen=True, kw_only=True)
class Weight:
    """`shape` has the file's four axes. Kernels want them turned to `order`, and then reshaped to `used_shape`."""

    name: str
    shape: tuple[int, ...]
    order: tuple[int, ...] = (0, 1, 2, 3)
    used_shape: tuple[int, ...]
    initializer: str
    is_trained: bool
    is_statistic: bool = False
    """Training changes it, but not by a gradient."""
    decay: float = 0.0
    regularizer: float = 0.0
    clip_norm: float | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * FLOAT32.itemsize

    def as_stored(self, used: Array) -> Array:
        """A view, with the file's axes."""
        return used.reshape([self.shape[axis] for axis in self.order]).transpose(np.argsort(self.order))

    def zeros(self) -> Array:
        return np.zeros(self.used_shape, FLOAT32)


def _fill(weight: Weight, array: Array, generator: np.random.Generator) -> None:
    family, _, law = weight.initializer.partition("_")
    if family not in FAMILIES:
        array.fill(family == "ones")
        return
    filters, channels, height, width = weight.shape
    if filters == channels == 1:
        fan_in, fan_out = height if height > 1 else width, width
    else:
        fan_in, fan_out = channels * height * width, filters * height * width
    variance = {"lecun": 1 / fan_in, "xavier": 2 / (fan_in + fan_out), "he": 2 / fan_in}[family]
    if law == "normal":
        generator.standard_normal(dtype=np.float32, out=array)
        array *= math.sqrt(variance)
    else:
        generator.random(dtype=np.float32, out=array)
        array -= 0.5
        array *= 2 * math.sqrt(variance if family == "lecun" else 3 * variance)


def initial_values(weights: Iterable[Weight], keep: Callable[[Array], Array] = np.asarray) -> dict[str, Array]:
    """Each in its `used_shape`, and where `keep` puts it."""
    generator, arrays = np.random.default_rng(0), {}
    for weight in weights:
        _fill(weight, array := weight.zeros(), generator)
        arrays[weight.name] = keep(array)
    return arrays
