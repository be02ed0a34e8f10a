"""Pooling, channels last."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dunnock.ir.dims import Dim
from dunnock.ir.functions import FUNCTIONS
from dunnock.ir.rules import NUMERIC, Checker, check_kind
from dunnock.ir.types import Array, TensorType
from dunnock.ir.values import Composite, Primitive, Value, constant
from dunnock.ops.primitives.movement import broadcast_to
from dunnock.ops.primitives.reduction import identity_of
from dunnock.ops.window import Window, slide, tap_count, taps


@dataclass(frozen=True)
class Pool(Primitive):
    """The sum or the maximum of each window. Padding takes no part."""

    function: Literal["add", "maximum"]
    window: Window

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_kind(NUMERIC, input=x)
        return x.with_shape((*slide(check, self.window, x), x.shape[-1]))

    def flops(self, result: TensorType, x: TensorType) -> Dim:
        return result.size * tap_count(self.window)

    def evaluate(self, x: Array) -> Array:
        parts = (under for _, under in taps(self.window, x, identity_of(self.function, x.dtype)))
        with np.errstate(all="ignore"):
            return functools.reduce(FUNCTIONS[self.function].meaning, parts)


@dataclass(frozen=True)
class AveragePool(Composite):
    """The mean of each window. `counted` is how much padding, before and after each axis, the divisor includes."""

    window: Window
    counted: tuple[tuple[Dim, Dim], ...]

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_kind("f", input=x)
        return Pool("add", self.window).infer(check, x)

    def decompose(self, x: Value) -> Value:
        total = Pool("add", self.window)(x)
        uncounted = tuple(
            replace(axis, before=axis.before - before, after=axis.after - after)
            for axis, (before, after) in zip(self.window, self.counted)
        )
        if not any(axis.is_padded for axis in uncounted):
            return total / tap_count(self.window)
        space = (before + extent + after for extent, (before, after) in zip(x.shape[1:], self.counted))
        return total / Pool("add", uncounted)(broadcast_to(constant(1, x.dtype), (1, *space, 1)))
