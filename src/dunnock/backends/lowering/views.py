"""Tensors as strided windows on memory, so that reshaping, transposing, slicing and broadcasting move nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dunnock.backends.lowering.axes import Axes
from dunnock.backends.protocol import Buffer
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape, Sizes
from dunnock.ir.rules import left_pad, with_extent
from dunnock.ir.types import Array, DType, TensorType
from dunnock.ir.values import Extents


@dataclass(eq=False)
class Storage:
    """A block of memory. As it stands, one that the caller brings to each run."""


@dataclass(eq=False)
class Activation(Storage):
    size: Dim
    buffer: Buffer | None = None
    """Asked for when a step first touches the storage."""


@dataclass(eq=False)
class Weight(Storage):
    """Bytes that `fill` writes once, or else `shared`: an array of the model's that can be used as it is."""

    size: int
    fill: Callable[[Array], None]
    shared: Array | None = None

    def contents(self) -> Array:
        if self.shared is not None:
            return self.shared.reshape(-1).view(np.uint8)
        self.fill(block := np.zeros(self.size, np.uint8))
        return block

    def release(self) -> None:
        """Let go of the model's array, once it has been copied."""
        del self.fill
        self.shared = None


@dataclass(eq=False)
class Measured(Storage):
    """Numbers that follow from the input shapes."""

    op: Extents


def dense_strides(shape: Shape) -> Shape:
    return tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """`strides` and `offset` count elements."""

    storage: Storage
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Dim = 0

    @staticmethod
    def whole(storage: Storage, type: TensorType) -> View:
        return View(storage, type.dtype, type.shape, dense_strides(type.shape))

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def is_dense(self) -> bool:
        return self.axes().strides in ((), (1,))

    def axes(self, start: int | None = None, stop: int | None = None) -> Axes:
        return Axes.of(self.shape[start:stop], self.strides[start:stop])

    def is_matrix(self, split: int) -> bool:
        """Whether the axes from `split` on can be walked as one."""
        return len(self.axes(split).extents) <= 1

    def coincides(self, other: View) -> bool:
        return (self.storage, self.offset, self.axes()) == (other.storage, other.offset, other.axes())

    def within(self, storage: Array, sizes: Sizes) -> Array:
        """The elements, given the memory of its storage."""
        if 0 in (shape := sizes.shape(self.shape)):
            return np.empty(shape, self.dtype)
        strides = [stride * self.dtype.itemsize for stride in sizes.shape(self.strides)]
        offset = sizes(self.offset) * self.dtype.itemsize
        return np.ndarray(shape, self.dtype, storage.reshape(-1).view(np.uint8), offset, strides)

    def transpose(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def narrow(self, axis: int, start: Dim, count: Dim, step: int = 1) -> View:
        stride = self.strides[axis]
        shape, strides = with_extent(self.shape, axis, count), with_extent(self.strides, axis, stride * step)
        return replace(self, shape=shape, strides=strides, offset=self.offset + start * stride)

    def broadcast(self, shape: Shape) -> View:
        # A symbolic extent that differs in form from the new one may still equal it, or may turn out to be 1.
        old = zip(left_pad(self.shape, len(shape)), left_pad(self.strides, len(shape)), shape)
        strides = tuple(
            stride if extent == new else stride * (1 - dims.equal(extent, 1)) for extent, stride, new in old
        )
        return replace(self, shape=shape, strides=strides)

    def reshape(self, shape: Shape) -> View | None:
        """None where the new axes do not fit within the runs of the old."""
        if self.is_dense:
            return replace(self, shape=shape, strides=dense_strides(shape))
        axes = self.axes()
        runs = list(zip(axes.extents, axes.strides))
        strides: list[Dim] = []
        taken: Dim = 1
        for extent in reversed(shape):
            if not runs and extent != 1:
                return None
            strides.append(taken * runs[-1][1] if runs else 0)
            taken = taken * extent
            if runs and taken == runs[-1][0]:
                runs, taken = runs[:-1], 1
        return None if runs else replace(self, shape=shape, strides=tuple(reversed(strides)))
