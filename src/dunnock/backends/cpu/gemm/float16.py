"""The float16 micro-kernel, which has twice float32's lanes.

A sum of halves drifts as it grows, so a long one is moved into float32 totals at intervals.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer, on_stack
from dunnock.backends.cpu.codegen.vectors import Vec, literal
from dunnock.backends.cpu.gemm.accumulators import Accumulators, Prefetch
from dunnock.backends.cpu.gemm.micro_kernel import MicroKernel
from dunnock.backends.cpu.target import VectorUnit
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT16, FLOAT32, INT64, Array

LONGEST_HALF_SUM = 160
_INTERVAL = 128


@dataclass(frozen=True)
class Float16(MicroKernel):
    title = "float16 gemm"
    left = sums = FLOAT16
    step_bytes = FLOAT16.itemsize

    is_long: bool
    """Whether a sum has more than `LONGEST_HALF_SUM` terms."""
    has_bias: bool = False

    @property
    def header_bytes(self) -> int:
        return self.step_bytes if self.has_bias else 0

    def with_bias(self, unit: VectorUnit) -> Self | None:
        return replace(self, has_bias=True)

    def resumed(self, k: Builder, rows: int, vectors: int, sums: Pointer | None, row_stride: Dim = 0) -> Accumulators:
        return (_LongSums if self.is_long else _ShortSums)(k, rows, vectors, sums, row_stride)

    def _fill(self, header: Array, body: Array, weights: Array) -> None:
        body.view(FLOAT16).reshape(weights.shape)[...] = weights


class _ShortSums(Accumulators):
    dtype = FLOAT16


class _LongSums(_ShortSums):
    def __init__(self, k: Builder, rows: int, vectors: int, initial: Pointer | None, row_stride: Dim) -> None:
        super().__init__(k, rows, vectors, initial, row_stride)
        self._totals = on_stack(k, rows * self._columns)
        self._terms = on_stack(k, 1, INT64)
        self._terms.set_integer(0)
        with k.at_lanes(self._lanes):
            for number in range(rows * vectors):
                (self._totals + number * self._lanes).store(literal(k, 0, FLOAT32))

    def accumulate(
        self, rows: Sequence[Pointer], stride: Dim, panel: Pointer, depth: Dim, prefetch: Prefetch | None, unroll: int
    ) -> None:
        k = self._k
        for start, count in k.blocks(depth, _INTERVAL):
            for _ in k.when(dims.at_least(self._terms.integer() + count, LONGEST_HALF_SUM + 1)):
                self._flush()
            self._terms.set_integer(self._terms.integer() + count)
            weights = panel.of(FLOAT16) + start * self._columns
            self._steps([row + start * stride for row in rows], stride, weights, count, prefetch, unroll)

    def _wide_rows(self) -> Iterator[list[Vec]]:
        for number, row in enumerate(self._registers):
            totals = self._load_row(self._totals + number * self._columns)
            yield [total + recent.value.convert("fpext", FLOAT32) for total, recent in zip(totals, row)]

    def _flush(self) -> None:
        for number, (values, row) in enumerate(zip(self._wide_rows(), self._registers)):
            for vector, (value, recent) in enumerate(zip(values, row)):
                (self._totals + (number * self._columns + vector * self._lanes)).store(value)
                recent.value = recent.value.like(0)
        self._terms.set_integer(0)

    def rows(self) -> Iterator[list[Vec]]:
        return ([value.convert("fptrunc", FLOAT16) for value in row] for row in self._wide_rows())
