"""The micro-kernels for block-wise weights that arrive at run time, as a trainer's frozen ones do.

They read the weights as a file packs them, and expand one panel at a time to float32, so one copy serves both
directions.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.backends.cpu.codegen import functions
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer, embedded
from dunnock.backends.cpu.codegen.vectors import Vec
from dunnock.backends.cpu.gemm.accumulators import WORD_BYTES
from dunnock.backends.cpu.gemm.micro_kernel import Columns, MicroKernel, Panel
from dunnock.backends.cpu.kernels.base import Access
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, INT32, UINT8


@dataclass(frozen=True)
class _Expanding(MicroKernel):
    """`levels` has a row of bytes for each output of the layer, and `scales` and `shifts` a row of blocks."""

    title = "expanding gemm"
    right = UINT8
    packs_slowly = True

    block: int
    bits: int
    adds_shifts: bool
    levels: Access
    scales: Access
    shifts: Access

    def _line(self, k: Builder, output: Dim, block: Dim, count: Dim | None = None) -> tuple[Vec, Vec]:
        """The slope and offset from levels to weights: of one output in every lane, or of `count` outputs."""
        scale, shift = (
            functions.cast((part.row(k, output) + block * part.stride).load(count, _step(part, count)), FLOAT32)
            for part in (self.scales, self.shifts)
        )
        return scale, shift if self.adds_shifts else -shift * scale

    def _weights(self, fields: Vec, line: tuple[Vec, Vec]) -> Vec:
        return fields.apply("and", 2**self.bits - 1).convert("sitofp", FLOAT32).multiply_add(*line)


def _step(part: Access, count: Dim | None) -> Dim:
    return 0 if count is None else part.rows.split_last()[2]


@dataclass(frozen=True)
class Expanding(_Expanding):
    """A panel's columns are outputs. One gathered word of each serves several depths."""

    def steps(self, depth: Dim) -> Dim:
        return dims.round_up(depth, self.block)

    def pack(self, k: Builder, panel: Panel, columns: Columns, destination: Pointer) -> None:
        in_word = 8 * WORD_BYTES // self.bits
        words, stride = self.block // in_word, _step(self.levels, 1) // WORD_BYTES
        for column, count in k.vectors(columns.width):
            start = self.levels.row(k, columns.first + column).of(INT32)
            for block in k.loop(self.steps(panel.depth) // self.block):
                line = self._line(k, columns.first + column, block, count)
                for word in k.loop((block + 1) * words, block * words):
                    fields = (start + word).load(count, stride)
                    for place in range(in_word):
                        weights = self._weights(fields.apply("shift_right", place * self.bits), line)
                        (destination + ((word * in_word + place) * panel.tile.columns + column)).store(weights)


@dataclass(frozen=True)
class TransposedExpanding(_Expanding):
    """A panel's rows are outputs. No vector straddles two blocks."""

    def pack(self, k: Builder, panel: Panel, columns: Columns, destination: Pointer) -> None:
        in_byte = 8 // self.bits
        distances = embedded(k, np.arange(k.lanes, dtype=INT32) % in_byte * self.bits).load()
        for output in k.loop(panel.depth):
            for vector in range(panel.tile.vectors):
                # Past the last column, the last vector is repeated, and nothing reads its sums.
                first = columns.first + dims.minimum(vector * k.lanes, columns.width - k.lanes)
                stored = (self.levels.row(k, output) + first // in_byte).load(k.lanes // in_byte)
                fields = stored.shuffle([lane // in_byte for lane in range(k.lanes)]).convert("zext", INT32)
                line = self._line(k, output, first // self.block)
                place = destination + (output * panel.tile.columns + vector * k.lanes)
                place.store(self._weights(fields.apply("shift_right", distances), line))
