"""The register tile at the heart of every matrix product."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer
from dunnock.backends.cpu.codegen.vectors import Variable, Vec, literal
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32

UNROLL = 4
_LINE = 16
"""Floats in a cache line."""


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


class Lookahead:
    """Fetches weights that a later task needs, spread evenly over this one so that it never waits for memory."""

    def __init__(self, start: Pointer, size: Dim, steps: Dim) -> None:
        """Cover `size` floats in `steps` calls, each of which fetches at most two lines."""
        self._k = k = start.k
        self._slot = k.stack("ptr")
        self._half_step = k.hold(size // (2 * steps) + 1)
        self._count = 1 if isinstance(self._half_step, int) and 2 * self._half_step <= _LINE else 2
        k.do(f"store ptr {start.name}, ptr {self._slot}")

    def step(self) -> None:
        position = Pointer(self._k, self._k.emit(f"load ptr, ptr {self._slot}"), FLOAT32)
        for line in range(self._count):
            (position + line * self._half_step).prefetch()
        self._k.do(f"store ptr {(position + 2 * self._half_step).name}, ptr {self._slot}")


class Sums:
    """A block of results, held in registers."""

    def __init__(self, k: Builder, rows: int, vectors: int) -> None:
        self._k, self._vectors = k, vectors
        self._sums = [[Variable(literal(k, 0, FLOAT32)) for _ in range(vectors)] for _ in range(rows)]

    def accumulate(
        self, rows: Sequence[Pointer], stride: Dim, panel: Pointer, depth: Dim, lookahead: Lookahead | None, unroll: int
    ) -> None:
        """Add the products of `depth` elements of each row, `stride` apart, and as many rows of the packed `panel`."""
        k = self._k
        for start, count in k.blocks(depth, unroll):
            for step in range(count) if isinstance(count, int) else k.loop(count):
                self._step([row + (start + step) * stride for row in rows], panel + (start + step) * self._columns)
            if lookahead is not None and count == unroll:
                lookahead.step()

    @property
    def _columns(self) -> int:
        return self._vectors * self._k.lanes

    def _step(self, elements: Sequence[Pointer], panel: Pointer) -> None:
        weights = [(panel + vector * self._k.lanes).load() for vector in range(self._vectors)]
        for element, sums in zip(elements, self._sums):
            left = element.load(stride=0)
            for weight, total in zip(weights, sums):
                total.value = left.multiply_add(weight, total.value)

    def rows(self) -> Iterator[list[Vec]]:
        return ([total.value for total in row] for row in self._sums)

    def store(self, destination: Pointer, row_stride: Dim) -> None:
        for row, values in enumerate(self.rows()):
            for vector, value in enumerate(values):
                (destination + (row * row_stride + vector * self._k.lanes)).store(value)
