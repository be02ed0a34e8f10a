"""Copies the slices that indices choose."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import fault, operand
from dunnock.backends.cpu.codegen.vectors import scalar_type
from dunnock.backends.cpu.kernels.base import Access, Axes, Kernel, unflatten
from dunnock.backends.cpu.kernels.output import Output
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import INT64, DType


@dataclass(frozen=True)
class TakeKernel(Kernel):
    """The rows of `source` are the axes before the indexed one, and its columns those after."""

    source: Access
    outer: Dim
    extent: Dim
    axis_stride: Dim
    columns: Dim
    index_slot: int
    index_dtype: DType
    indices: Axes
    output: Output

    @property
    def tasks(self) -> Dim:
        return self.outer * self.indices.size

    @property
    def work(self) -> Dim:
        return self.tasks * (self.columns // 4 + 8)

    def emit(self, k: Builder) -> None:
        stride = self.source.stride
        for task in k.tasks(self.tasks):
            outer, position = unflatten(task, (self.outer, self.indices.size))
            stored = (operand(k, self.index_slot, self.index_dtype) + self.indices.offset(position)).scalar()
            if self.index_dtype != INT64:
                stored = k.pure(f"sext {scalar_type(self.index_dtype)} {stored} to i64")
            given = k.integer(stored)
            index = k.hold(given + (1 - dims.at_least(given, 0)) * self.extent)
            is_inside = dims.at_least(index, 0) * dims.at_least(self.extent - 1, index)
            for _ in k.when(is_inside):
                source, writer = self.source.row(k, outer) + index * self.axis_stride, self.output.row(k, task)
                for column, count in k.vectors(self.columns):
                    writer.write(column, count, (source + column * stride).load(count, stride))
            for _ in k.when(1 - is_inside):
                fault(k).set_scalar("1")
                (fault(k) + 1).set_scalar(stored)
