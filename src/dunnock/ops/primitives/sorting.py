"""Putting an axis in order."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir.rules import NUMERIC, Checker, check_kind
from dunnock.ir.types import INT64, Array, TensorType
from dunnock.ir.values import Primitive


@dataclass(frozen=True)
class ArgSort(Primitive):
    """The positions that put `axis` in order. Equal elements keep theirs, and NaN counts as the largest."""

    axis: int
    descending: bool = False

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_kind(NUMERIC, input=x)
        return TensorType(INT64, x.shape)

    def evaluate(self, x: Array) -> Array:
        if not self.descending:
            return np.argsort(x, self.axis, kind="stable").astype(INT64)
        # Negating would overflow the least integer.
        backward = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
        return np.asarray(x.shape[self.axis] - 1 - np.flip(backward, self.axis), INT64)
