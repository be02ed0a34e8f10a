"""Kernels that read or write the slices that indices choose."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dunnock.backends.cpu.codegen import functions
from dunnock.backends.cpu.codegen.builder import Builder, block_length
from dunnock.backends.cpu.codegen.memory import fault, operand
from dunnock.backends.cpu.kernels.base import Access, Kernel
from dunnock.backends.cpu.kernels.output import Output
from dunnock.backends.lowering.axes import Axes, unflatten
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.errors import DunnockError
from dunnock.ir.types import INT64, DType
from dunnock.ops.primitives.indexing import index_error
from dunnock.ops.primitives.reduction import Combiner

_SCATTERED_COLUMNS = 1024


@dataclass(frozen=True)
class Indices:
    slot: int
    dtype: DType
    axes: Axes

    def at(self, k: Builder, position: Dim) -> Dim:
        stored = (operand(k, self.slot, self.dtype) + self.axes.offset(position)).scalar()
        return k.integer(stored if self.dtype == INT64 else k.pure(f"sext i{8 * self.dtype.itemsize} {stored} to i64"))


@dataclass(frozen=True)
class Gathered:
    """The rows of `source` are its axes but the indexed one and the columns."""

    indices: Indices
    source: Access
    axis_stride: Dim


@dataclass(frozen=True)
class IndexingKernel(Kernel):
    extent: Dim
    """Of the indexed axis."""
    columns: Dim

    def _when_inside(self, k: Builder, index: Dim, given: Dim) -> Iterator[None]:
        is_inside = dims.at_least(index, 0) * dims.at_least(self.extent - 1, index)
        yield from k.when(is_inside)
        for _ in k.when(1 - is_inside):
            fault(k).set_scalar("1")
            (fault(k) + 1).set_scalar(k.index(given))

    @property
    def can_fault(self) -> bool:
        return True

    def explain_fault(self, value: int, sizes: Sizes) -> DunnockError:
        return index_error(value, sizes(self.extent))


@dataclass(frozen=True)
class TakeKernel(IndexingKernel):
    """The output's formula begins with a slice of each of `sources`. Its rows are [outer, position, inner]."""

    sources: tuple[Gathered, ...]
    outer: Dim
    positions: Dim
    inner: Dim
    output: Output

    @property
    def tasks(self) -> Dim:
        return self.outer * self.positions

    @property
    def work(self) -> Dim:
        return self.tasks * self.inner * (self.columns // 8 + 4) * (len(self.sources) + self.output.cost)

    def _checked(self, k: Builder, position: Dim, sources: Sequence[Gathered]) -> Iterator[list[Dim]]:
        """The body runs if all the indices are in range."""
        if not sources:
            yield []
            return
        given = sources[0].indices.at(k, position)
        index = k.hold(given + (1 - dims.at_least(given, 0)) * self.extent)
        for _ in self._when_inside(k, index, given):
            yield from ([index, *others] for others in self._checked(k, position, sources[1:]))

    def emit(self, k: Builder) -> None:
        for task in k.tasks(self.tasks):
            outer, position = unflatten(task, (self.outer, self.positions))
            for indices in self._checked(k, position, self.sources):
                for inner in k.loop(self.inner):
                    starts = [
                        (each.source.row(k, outer * self.inner + inner) + index * each.axis_stride, each.source.stride)
                        for each, index in zip(self.sources, indices)
                    ]
                    writer = self.output.row(k, task * self.inner + inner)
                    for column, count in k.vectors(self.columns, self.output.lanes(k)):
                        writer.write(column, count, *((start + column * by).load(count, by) for start, by in starts))


@dataclass(frozen=True)
class ScatterKernel(IndexingKernel):
    """Changes `result` where it lies. A task is a block of columns, so each element sees its updates in order."""

    indices: Indices
    function: Combiner | None
    result: Access
    updates: Access

    @property
    def tasks(self) -> Dim:
        return dims.ceil_div(self.columns, _SCATTERED_COLUMNS)

    @property
    def work(self) -> Dim:
        return self.indices.axes.size * (self.columns // 4 + 8)

    def emit(self, k: Builder) -> None:
        for task in k.tasks(self.tasks):
            first = task * _SCATTERED_COLUMNS
            for position in k.loop(self.indices.axes.size):
                index = self.indices.at(k, position)
                for _ in k.when(dims.at_least(index, 0)):
                    for _ in self._when_inside(k, index, index):
                        self._update(k, index, position, first)

    def _update(self, k: Builder, index: Dim, position: Dim, first: Dim) -> None:
        for offset, count in k.vectors(block_length(self.columns, _SCATTERED_COLUMNS, first)):
            place = self.result.row(k, index) + (first + offset) * self.result.stride
            value = (self.updates.row(k, position) + (first + offset) * self.updates.stride).load(
                count, self.updates.stride
            )
            if self.function is not None:
                value = functions.call(self.function, place.load(count, self.result.stride), value)
            place.store(value, count, self.result.stride)
