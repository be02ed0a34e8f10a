"""The number formats in which an operator is tried. A case is written once, in real numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tests.tflite_import.files import Tensor, fed, weight

_ZERO_POINTS = {"int8": -3, "uint8": 125, "int16": 0}


@dataclass
class Form:
    """`name` is float32, int8, uint8, int16, hybrid (8-bit weights only), or a plain integer type."""

    name: str
    random: np.random.Generator

    @property
    def is_quantized(self) -> bool:
        return self.name in _ZERO_POINTS

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("float32" if self.name == "hybrid" else self.name)

    def out(self, reach: float = 4, **others: Any) -> Tensor:
        """A tensor that holds about -reach to reach."""
        if not self.is_quantized:
            return Tensor(dtype=self.dtype, **others)
        scale = reach / 2 ** (8 * self.dtype.itemsize - 1)
        return Tensor(dtype=self.dtype, scale=scale, zero_point=_ZERO_POINTS[self.name], **others)

    def fixed_out(self, low: float, high: float, wide_reach: float = 1) -> Tensor:
        """For the operators whose results must have exactly one range."""
        if self.name not in ("int8", "uint8"):
            return self.out(wide_reach)
        scale = (high - low) / 256
        return Tensor(
            dtype=self.dtype, scale=scale, zero_point=min(round(-low / scale), 255) + np.iinfo(self.dtype).min
        )

    def x(self, *shape: int, reach: float = 4, low: float | None = None) -> Tensor:
        like = self.out(reach)
        real = self.random.uniform(-0.95 * reach if low is None else low, 0.95 * reach, shape)
        if self.is_quantized:
            real = np.rint(real / like.scale) + like.zero_point
        return fed(real, self.dtype, scale=like.scale, zero_point=like.zero_point)

    def constant(self, *shape: int, reach: float = 4) -> Tensor:
        like = self.x(*shape, reach=reach)
        return weight(like.sample, scale=like.scale, zero_point=like.zero_point)

    def weights(self, *shape: int, axis: int | None = None, reach: float = 0.3) -> Tensor:
        """With `axis`, they have a scale for each channel where the form has that."""
        if self.name == "float32":
            return weight(self.random.uniform(-reach, reach, shape), np.float32)
        stored = self.random.integers(-127, 128, shape)
        if self.name == "uint8":
            return weight(np.clip(stored + 131, 0, 255), np.uint8, scale=reach / 127, zero_point=131)
        scale = reach / 127 * self.random.uniform(0.5, 1, () if axis is None else shape[axis])
        return weight(stored, np.int8, scale=scale, axis=axis or 0)

    def bias(self, count: int, x: Tensor, weights: Tensor) -> Tensor:
        real = self.random.uniform(-0.5, 0.5, count)
        if not self.is_quantized:
            return weight(real, np.float32)
        scale = x.scale * np.asarray(weights.scale)
        return weight(real / scale, np.int64 if self.name == "int16" else np.int32, scale=scale)

    def indices(self, limit: int, shape: Sequence[int], dtype: Any = np.int32) -> Tensor:
        return fed(self.random.integers(0, limit, shape), dtype)

    def flags(self, *shape: int) -> Tensor:
        return fed(self.random.random(shape) < 0.6)
