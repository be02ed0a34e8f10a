"""Operators that move elements without computing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.errors import error
from dunnock.ir.rules import (
    Checker,
    check_extents,
    check_same_dtype,
    invalid,
    left_pad,
    mismatch,
    normalize_axes,
    with_extent,
)
from dunnock.ir.types import Array, TensorType
from dunnock.ir.values import Operand, Primitive, Value, as_value


@dataclass(frozen=True)
class Movement(Primitive):
    """Its NumPy meaning works on any type, symbolic extents among them."""


def _numbers(bound: Any) -> Any:
    """Tell the type checker that these attributes have been bound."""
    return bound


@dataclass(frozen=True)
class Reshape(Movement):
    shape: Shape
    is_as_stated: Dim = field(default=1, compare=False, repr=False)
    """0 at those sizes where the file means another shape, since to it an extent of 0 copies the input's."""

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_extents(check, self.shape)
        size = dims.product(self.shape)
        if check.fails(dims.equal(x.size, size)):
            raise mismatch(f"{x} has {x.size} elements, but the shape {list(self.shape)} holds {size}")
        if check.fails(self.is_as_stated):
            raise error(
                f"its shape comes out as {list(self.shape)}, in which a 0 would copy an extent of {x}",
                "give inputs with no empty axis, or export the model with allowzero=1 or fixed input shapes",
            )
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.reshape(x, _numbers(self.shape))


@dataclass(frozen=True)
class Transpose(Movement):
    order: tuple[int, ...]

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        if sorted(self.order) != list(range(x.rank)):
            raise invalid(f"{list(self.order)} is not an ordering of the axes of {x}")
        return x.with_shape(tuple(x.shape[axis] for axis in self.order))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(self.order.index(axis) for axis in range(len(self.order)))


@dataclass(frozen=True)
class BroadcastTo(Movement):
    shape: Shape

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_extents(check, self.shape)
        pairs = zip(left_pad(x.shape, len(self.shape)), self.shape)
        if x.rank > len(self.shape) or any(
            check.fails(dims.maximum(dims.equal(old, new), dims.equal(old, 1))) for old, new in pairs
        ):
            raise mismatch(f"{x} does not broadcast to {list(self.shape)}")
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, _numbers(self.shape))


@dataclass(frozen=True)
class Slice(Movement):
    """Take `count` positions of one axis: `start`, `start + step` and so on."""

    axis: int
    start: Dim
    count: Dim
    step: int = 1

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_extents(check, (self.count,))
        ends = (self.start, self.start + (self.count - 1) * self.step)
        low, high = ends if self.step > 0 else ends[::-1]
        inside = dims.at_least(low, 0) * dims.at_least(x.shape[self.axis] - 1, high)
        if check.fails(dims.maximum(inside, dims.equal(self.count, 0))):
            raise mismatch(f"positions {low} to {high} do not all lie on axis {self.axis} of {x}")
        return x.with_shape(with_extent(x.shape, self.axis, self.count))

    def evaluate(self, x: Array) -> Array:
        before = (slice(None),) * self.axis
        return x[(*before, slice(self.start, None, self.step))][(*before, slice(self.count))]


@dataclass(frozen=True)
class Concat(Movement):
    axis: int

    def infer(self, check: Checker, *parts: TensorType) -> TensorType:
        check_same_dtype(*parts)
        first = parts[0]
        for part in parts[1:]:
            pairs = zip(with_extent(first.shape, self.axis), with_extent(part.shape, self.axis))
            if part.rank != first.rank or any(check.fails(dims.equal(a, b)) for a, b in pairs):
                raise mismatch(f"{first} and {part} must agree on every axis but {self.axis} to be joined")
        return first.with_shape(with_extent(first.shape, self.axis, sum(part.shape[self.axis] for part in parts)))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Pad(Movement):
    """Surround `x` with copies of a scalar."""

    before: Shape
    after: Shape

    def infer(self, check: Checker, x: TensorType, fill: TensorType) -> TensorType:
        check_same_dtype(x, fill)
        check_extents(check, self.before + self.after)
        if fill.rank or not len(self.before) == len(self.after) == x.rank:
            raise invalid(f"padding {x} takes a scalar, and two amounts for each axis")
        return x.with_shape(tuple(a + n + b for a, n, b in zip(self.before, x.shape, self.after)))

    def evaluate(self, x: Array, fill: Array) -> Array:
        result = np.full(_numbers([a + n + b for a, n, b in zip(self.before, x.shape, self.after)]), fill, x.dtype)
        result[tuple(slice(a, a + n) for a, n in zip(self.before, x.shape))] = x
        return result


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    return x if tuple(shape) == x.shape else Reshape(tuple(shape))(x)


def transpose(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == list(range(x.rank)) else Transpose(tuple(order))(x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(destination % x.rank, order.pop(source))
    return transpose(x, order)


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    return x if tuple(shape) == x.shape else BroadcastTo(tuple(shape))(x)


def narrow(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    return x if (start, count, step) == (0, x.shape[axis], 1) else Slice(axis, start, count, step)(x)


def pad(x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: Operand = 0) -> Value:
    if all(amount == 0 for amount in (*before, *after)):
        return x
    return Pad(tuple(before), tuple(after))(x, as_value(fill, x.dtype))


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    rank = x.rank + len(axes)
    added, old = normalize_axes(tuple(axes), rank), iter(x.shape)
    return reshape(x, [1 if axis in added else next(old) for axis in range(rank)])


def along(vector: Value, axis: int, rank: int) -> Value:
    """Shape a vector so that it broadcasts along one axis of a tensor of `rank`."""
    return reshape(vector, with_extent((1,) * rank, axis, vector.type.size))


def flip(x: Value, axis: int) -> Value:
    return narrow(x, axis, dims.maximum(x.shape[axis] - 1, 0), x.shape[axis], -1)


def resized(x: Value, axis: int, extent: Dim) -> Value:
    """Cut one axis short, or fill it up with zeros."""
    zeros = (0,) * x.rank
    grown = pad(x, zeros, with_extent(zeros, axis, dims.maximum(extent - x.shape[axis], 0)))
    return narrow(grown, axis, 0, extent)


def spaced_out(x: Value, axis: int, spacing: int) -> Value:
    """With `spacing - 1` zeros after each position."""
    if spacing == 1:
        return x
    spaced = resized(unsqueeze(x, [axis + 1]), axis + 1, spacing)
    return reshape(spaced, with_extent(x.shape, axis, x.shape[axis] * spacing))
