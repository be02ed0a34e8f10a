"""Kernels that compute each element by itself: formulas, copies and counting."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.backends.cpu.codegen.builder import Builder, block_length
from dunnock.backends.cpu.codegen.vectors import lane_numbers, splat
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.cpu.kernels.output import Output
from dunnock.backends.lowering.axes import unflatten
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import INT64

_DENSE_BLOCK = 2048
_STRIDED_BLOCK = 128
"""Columns whose cache lines all stay in the first level until the next rows want them."""


@dataclass(frozen=True)
class MapKernel(Kernel):
    rows: Dim
    columns: Dim
    output: Output
    counts: bool = False
    """Whether the formula's first operand is the number of the column."""

    @property
    def _is_strided(self) -> bool:
        return any(access.stride not in (0, 1) for access in (self.output.result, *self.output.operands))

    @property
    def _block(self) -> int:
        return _STRIDED_BLOCK if self._is_strided else _DENSE_BLOCK

    @property
    def tasks(self) -> Dim:
        return self.rows * dims.ceil_div(self.columns, self._block)

    @property
    def work(self) -> Dim:
        gather_cost = 8 if self._is_strided else 0
        return self.rows * (self.columns // 8 + 1) * (self.output.cost + gather_cost)

    def emit(self, k: Builder) -> None:
        blocks = dims.ceil_div(self.columns, self._block)
        for task in k.tasks(self.tasks):
            if self._is_strided and blocks != 1:
                block, row = unflatten(task, (blocks, self.rows))
            else:
                row, block = unflatten(task, (self.rows, blocks))
            writer, start = self.output.row(k, k.hold(row, (0, dims.bounds(self.rows)[1]))), k.hold(block * self._block)
            for offset, count in k.vectors(block_length(self.columns, self._block, start), self.output.lanes(k)):
                numbers = [lane_numbers(k, INT64) + splat(k, k.index(start + offset), INT64)] if self.counts else []
                writer.write(start + offset, count, *numbers)
