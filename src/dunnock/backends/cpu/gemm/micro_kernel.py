"""What a number format tells the GEMM driver: its tiles and their cost, its panels, and its accumulators.

A panel holds the right operand's columns for one tile. It is a header, if any, and then for each tap one row of weights
for each step of the depth.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self, TypeAlias

import numpy as np

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer
from dunnock.backends.cpu.gemm.accumulators import UNROLL, WORD_BYTES, Accumulators
from dunnock.backends.cpu.target import VectorUnit
from dunnock.backends.lowering.axes import Axes
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, UINT8, Array, DType

Packer: TypeAlias = tuple[tuple[int, ...], Callable[[Array], None]]
"""A shape in 32-bit words, and what fills it."""

_MOST_ROWS = 8
"""Each row of a tile may need a register for its address."""
_MOST_VECTORS = 8
_SUMS_IN_FLIGHT = 8
"""It takes this many accumulators to hide the latency of each."""


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


@dataclass(frozen=True)
class Panel:
    """`depth` is the left operand's elements at each of its taps."""

    tile: Tile
    taps: Dim
    depth: Dim


@dataclass(frozen=True)
class Unpacked:
    """How a right operand that arrives at run time lies in memory. `stride` is from one column to the next."""

    groups: Axes
    depths: Axes
    stride: Dim


@dataclass(frozen=True)
class Columns:
    """The part of such an operand that one panel takes: `width` columns from `source`, whose number is `first`."""

    source: Pointer
    layout: Unpacked
    first: Dim
    width: Dim


@dataclass(frozen=True)
class MicroKernel:
    """One number format, on one instruction set. It is part of a kernel, so its fields say all that its code needs."""

    title: ClassVar[str] = "gemm"
    left: ClassVar[DType] = FLOAT32
    right: ClassVar[DType] = FLOAT32
    """Of an operand that arrives at run time."""
    sums: ClassVar[DType] = FLOAT32
    step_bytes: ClassVar[int] = WORD_BYTES
    """Of one column's weights for one step."""
    sums_in_registers: ClassVar[bool] = True
    packs_slowly: ClassVar[bool] = False

    def steps(self, depth: Dim) -> Dim:
        """The rows of a panel that `depth` elements are multiplied by."""
        return depth

    def unroll(self, unit: VectorUnit) -> int:
        """The steps between two prefetches."""
        return unit.lanes_of(self.sums) if unit.multiplies_by_lane else UNROLL

    @property
    def header_bytes(self) -> int:
        """For each column."""
        return 0

    def panel_bytes(self, panel: Panel) -> Dim:
        return panel.tile.columns * (self.header_bytes + panel.taps * self.steps(panel.depth) * self.step_bytes)

    def with_bias(self, unit: VectorUnit) -> Self | None:
        """The variant whose sums start from a constant for each column. None where that would gain nothing."""
        return None

    def tiles(self, unit: VectorUnit) -> Iterator[Tile]:
        for vectors in range(1, _MOST_VECTORS + 1):
            for rows in range(_MOST_ROWS, 0, -1):
                if rows * vectors + self._operand_registers(unit, rows, vectors) <= unit.registers:
                    yield Tile(rows, vectors, unit.lanes_of(self.sums))

    def _operand_registers(self, unit: VectorUnit, rows: int, vectors: int) -> int:
        return vectors + (rows if unit.multiplies_by_lane else 1)

    def cycles(self, unit: VectorUnit, rows: int, vectors: int) -> float:
        """For one step, on a core that starts two multiply-adds in a cycle. Loads take slots even beside them."""
        if unit.multiplies_by_lane:
            return max(rows * vectors, _SUMS_IN_FLIGHT) / 2 + (vectors + rows / 4 + 1) / 4
        return max(rows * vectors, rows + vectors, _SUMS_IN_FLIGHT) / 2 + (rows + 1.5 * vectors) / 6

    def accumulators(self, k: Builder, rows: int, vectors: int, header: Pointer) -> Accumulators:
        return self.resumed(k, rows, vectors, header if self.header_bytes else None)

    def resumed(self, k: Builder, rows: int, vectors: int, sums: Pointer | None, row_stride: Dim = 0) -> Accumulators:
        """Accumulators that start from stored sums, or from 0."""
        return Accumulators(k, rows, vectors, sums, row_stride)

    def pack(self, k: Builder, panel: Panel, columns: Columns, destination: Pointer) -> None:
        """Make one panel at run time."""
        raise NotImplementedError

    def packer(self, weights: Array, panel: Panel, groups: int = 1, header: Array | None = None) -> Packer:
        """For constant `weights` of [*taps and depth, groups * columns]. The panels follow group by group.

        `header` is added to what the format itself puts there, for each column.
        """
        size, width, columns = self.panel_bytes(panel), panel.tile.columns, weights.shape[-1] // groups
        taps, depth = panel.taps, panel.depth
        assert isinstance(size, int) and isinstance(taps, int) and isinstance(depth, int)
        count = math.ceil(columns / width)

        def fill(packed: Array) -> None:
            for group, number in np.ndindex(groups, count):
                start = group * columns + number * width
                own = slice(start, min(start + width, (group + 1) * columns))
                head, body = np.split(packed[group, number].view(UINT8), [self.header_bytes * width])
                self._fill(head, body, _widened(weights[..., own], width).reshape(taps, depth, width))
                if header is not None:
                    head.view(self.sums)[: own.stop - start] += header[own]

        return (groups, count, size // WORD_BYTES), fill

    def _fill(self, header: Array, body: Array, weights: Array) -> None:
        """Write one panel's bytes, which are zeros so far, from `weights` of [tap, depth, column]."""
        raise NotImplementedError


def _widened(part: Array, width: int) -> Array:
    missing = width - part.shape[-1]
    return np.pad(part, [*[(0, 0)] * (part.ndim - 1), (0, missing)]) if missing else part


def in_steps(weights: Array, size: int) -> Array:
    """[tap, depth, column] as [tap, step, column, `size` depths], with zeros to fill the last step."""
    taps, depth, columns = weights.shape
    steps = math.ceil(depth / size)
    padded = np.zeros((taps, steps * size, columns), weights.dtype)
    padded[:, :depth] = weights
    return padded.reshape(taps, steps, size, columns).swapaxes(-1, -2)
