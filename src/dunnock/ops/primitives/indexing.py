"""Operators that choose elements by index."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir.errors import DunnockError, error
from dunnock.ir.rules import Checker, check_kind, with_extent
from dunnock.ir.types import Array, TensorType
from dunnock.ops.primitives.movement import Movement


def index_error(index: int, extent: int) -> DunnockError:
    valid = f"from {-extent} to {extent - 1}" if extent else "in range, and an empty axis has none"
    return error(
        f"index {index} is out of range for an axis of size {extent}",
        f"check the input that these indices come from: each must be {valid}",
    )


@dataclass(frozen=True)
class Take(Movement):
    """Pick positions of one axis. A negative index counts from the end; one out of range is an error."""

    axis: int

    def infer(self, check: Checker, x: TensorType, indices: TensorType) -> TensorType:
        check_kind("i", indices=indices)
        return x.with_shape(with_extent(x.shape, self.axis, *indices.shape))

    def evaluate(self, x: Array, indices: Array) -> Array:
        extent = x.shape[self.axis]
        outside = indices[(indices < -extent) | (indices >= extent)]
        if outside.size:
            raise index_error(int(outside[0]), extent)
        return np.asarray(np.take(x, indices, self.axis), x.dtype)
