"""Running totals along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.functions import FUNCTIONS
from dunnock.ir.rules import Checker, check_kind, with_extent
from dunnock.ir.types import TensorType
from dunnock.ir.values import Composite, Elementwise, Value, apply, cast, where
from dunnock.ops.functions.numerics import log1p, widened
from dunnock.ops.primitives.movement import flip, narrow, pad
from dunnock.ops.primitives.reduction import Combiner, identity_of


@dataclass(frozen=True)
class Accumulate(Composite):
    """Each position combines itself with all before it on `axis`."""

    function: Combiner
    axis: int

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_kind(FUNCTIONS[self.function].kinds, input=x)
        return x

    def flops(self, result: TensorType, x: TensorType) -> Dim:
        return x.size

    def decompose(self, x: Value) -> Value:
        return _by_doubling(x, self.axis, Elementwise(self.function), identity_of(self.function, x.dtype))


def _shifted(x: Value, axis: int, distance: int, fill: float) -> Value:
    zeros, extent = (0,) * x.rank, x.shape[axis]
    return narrow(pad(x, with_extent(zeros, axis, dims.minimum(distance, extent)), zeros, fill), axis, 0, extent)


def _by_doubling(x: Value, axis: int, combine: Callable[[Value, Value], Value], identity: float) -> Value:
    """A dynamic axis gets as many rounds as the longest possible one needs."""
    extent = x.shape[axis]
    longest = extent if isinstance(extent, int) else int(min(dims.bounds(extent)[1], dims.LARGEST_SYMBOL))
    for doubling in range(max(longest - 1, 0).bit_length()):
        x = combine(_shifted(x, axis, 2**doubling, identity), x)
    return x


def _log_add_exp(a: Value, b: Value) -> Value:
    gap = where(apply("equal", a, b), 0, -apply("abs", a - b))  # Equal infinities differ by NaN.
    return apply("maximum", a, b) + log1p(apply("exp", gap))


def accumulate(function: Combiner, x: Value, axis: int, *, exclusive: bool = False, backward: bool = False) -> Value:
    if backward:
        return flip(accumulate(function, flip(x, axis), axis, exclusive=exclusive), axis)
    if exclusive:
        x = _shifted(x, axis, 1, identity_of(function, x.dtype))
    return cast(Accumulate(function, axis)(widened(x)), x.dtype)


def log_cumulative_sum_exp(x: Value, axis: int) -> Value:
    return cast(_by_doubling(widened(x), axis, _log_add_exp, -math.inf), x.dtype)
