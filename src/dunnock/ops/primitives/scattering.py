"""Writing to positions chosen by index."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.ir import dims
from dunnock.ir.functions import FUNCTIONS
from dunnock.ir.rules import Checker, check_kind, check_same_dtype, mismatch
from dunnock.ir.types import Array, TensorType
from dunnock.ir.values import Primitive
from dunnock.ops.primitives.indexing import index_error
from dunnock.ops.primitives.reduction import Combiner


@dataclass(frozen=True)
class Scatter(Primitive):
    """Combine each row of `updates` into the row of `x` that its index names, in their order.

    With no `function`, the last update of a row replaces it. A negative index is passed over, and one too
    large is an error.
    """

    function: Combiner | None

    def infer(self, check: Checker, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        check_kind("i", indices=indices)
        check_same_dtype(x, updates)
        if self.function is not None:
            check_kind(FUNCTIONS[self.function].kinds, updates=updates)
        expected = (*indices.shape, *x.shape[1:])
        if (
            not x.rank
            or len(expected) != updates.rank
            or any(map(check.fails, map(dims.equal, expected, updates.shape)))
        ):
            raise mismatch(f"the updates {updates} do not fit the indices {indices} and the result {x}")
        return x

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        if (outside := indices[indices >= len(x)]).size:
            raise index_error(int(outside[0]), len(x))
        result, counts = np.array(x), indices >= 0
        if self.function is None:
            result[indices[counts]] = updates[counts]
        else:
            combine: Any = FUNCTIONS[self.function].meaning
            with np.errstate(all="ignore"):
                combine.at(result, indices[counts], updates[counts])
        return result
