"""The 8-bit micro-kernel: adjacent unsigned bytes by signed weights, into exact int32 sums.

A word of its panel holds one column's weights for four depths. The header is the sums to start from, which allow for
the left operand's zero point.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dunnock.backends.cpu.codegen import dot
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer
from dunnock.backends.cpu.codegen.vectors import Variable, Vec, literal, splat
from dunnock.backends.cpu.gemm.accumulators import WORD_BYTES, Accumulators, Prefetch
from dunnock.backends.cpu.gemm.micro_kernel import Columns, MicroKernel, Panel, Tile, in_steps
from dunnock.backends.cpu.target import Dot, VectorUnit
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import INT8, INT32, UINT8, Array

SIGN_SHIFT = 128
_TAKING_SIGNED_BYTES = (Dot.SDOT, Dot.WIDENING, Dot.MAGNITUDES, Dot.SIGNS)


@dataclass(frozen=True)
class Int8(MicroKernel):
    title = "8-bit gemm"
    left = right = UINT8
    sums = INT32

    dot: Dot
    zero_point: int

    def steps(self, depth: Dim) -> Dim:
        return dims.ceil_div(depth, WORD_BYTES)

    @property
    def header_bytes(self) -> int:
        return WORD_BYTES

    def with_bias(self, unit: VectorUnit) -> Self | None:
        return self

    def tiles(self, unit: VectorUnit) -> Iterator[Tile]:
        """NEON narrows a pair of vectors at once."""
        return (tile for tile in super().tiles(unit) if not unit.is_neon or tile.vectors in (1, 2, 4, 6, 8))

    def _operand_registers(self, unit: VectorUnit, rows: int, vectors: int) -> int:
        if self.dot is Dot.VNNI:
            return vectors + 1
        return (1 if self.dot is Dot.SIGNS else 2) * vectors + 4

    def cycles(self, unit: VectorUnit, rows: int, vectors: int) -> float:
        if self.dot is Dot.MAGNITUDES:
            # Four instructions for each sum, and three to prepare each vector of weights.
            return ((4 * rows + 3) * vectors + rows / 2 + 2) / 3
        return super().cycles(unit, rows, vectors)

    def accumulators(self, k: Builder, rows: int, vectors: int, header: Pointer) -> Accumulators:
        return _WordSums(k, rows, vectors, header, self.dot)

    @property
    def _zero(self) -> int:
        """The zero point as the instruction sees it."""
        return self.zero_point - SIGN_SHIFT * (self.dot in _TAKING_SIGNED_BYTES)

    def _fill(self, header: Array, body: Array, weights: Array) -> None:
        excess = weights.sum((0, 1), INT32) * self._zero
        if self.dot is Dot.MAGNITUDES:
            excess += np.minimum(weights, 0).sum((0, 1), INT32)
        header.view(INT32)[...] = -excess
        body.view(INT8)[...] = self._laid_out(weights).ravel()

    def _laid_out(self, weights: Array) -> Array:
        return in_steps(weights, WORD_BYTES)

    def pack(self, k: Builder, panel: Panel, columns: Columns, destination: Pointer) -> None:
        """Columns beyond the width keep stale integers, whose sums nothing reads."""
        words, layout, nothing = self.steps(panel.depth), columns.layout, literal(k, 0, INT32)
        for column, count in k.vectors(columns.width):
            excess = Variable(nothing)
            for tap, word in k.nest([(0, panel.taps), (0, words)]):
                packed = Variable(nothing)
                for place in range(WORD_BYTES):
                    depth = word * WORD_BYTES + place
                    for _ in k.when(dims.at_least(panel.depth - 1, depth)):
                        offset = layout.depths.offset(tap * panel.depth + depth) + column * layout.stride
                        loaded = (columns.source + offset).load(count, layout.stride).convert("zext", INT32)
                        packed.value = packed.value.apply("or", loaded.apply("shift_left", 8 * place))
                (destination + ((1 + tap * words + word) * panel.tile.columns + column)).store(packed.value)
                excess.value = self._add_excess(excess.value, packed.value)
            (destination + column).store(-excess.value)

    def _add_excess(self, total: Vec, weights: Vec) -> Vec:
        """Add what a step sums where every byte on the left is the zero point."""
        zeros = total.like(int.from_bytes(bytes([self.zero_point] * WORD_BYTES), "little", signed=True))
        return dot.dot_product(self.dot, total, dot.split_left(self.dot, zeros), dot.split_right(self.dot, weights))


class _WordSums(Accumulators):
    dtype = INT32

    def __init__(self, k: Builder, rows: int, vectors: int, initial: Pointer, method: Dot) -> None:
        super().__init__(k, rows, vectors, initial)
        self._method = method
        # Given several steps at once, LLVM regroups these additions and runs out of registers.
        self._is_unrolled = rows <= 2 or method not in (Dot.MAGNITUDES, Dot.SMALL_WEIGHTS)

    def accumulate(
        self, rows: Sequence[Pointer], stride: Dim, panel: Pointer, depth: Dim, prefetch: Prefetch | None, unroll: int
    ) -> None:
        k, words, panel = self._k, depth // WORD_BYTES, panel.of(INT32)
        self._steps([replace(row, dtype=INT32, alignment=1) for row in rows], 1, panel, words, prefetch, unroll)
        rest = k.hold(depth - words * WORD_BYTES, (0, WORD_BYTES - 1))
        for _ in k.when(rest):
            self._step((partial_word(row + words * WORD_BYTES, rest) for row in rows), panel + words * self._columns)

    def _step(self, elements: Iterable[Vec], panel: Pointer) -> None:
        weights = [dot.split_right(self._method, weight) for weight in self._load_row(panel)]
        for element, row in zip(elements, self._registers):
            left = dot.split_left(self._method, element)
            for weight, total in zip(weights, row):
                total.value = dot.dot_product(self._method, total.value, left, weight)


def partial_word(start: Pointer, count: Dim) -> Vec:
    """Up to four bytes in every lane, and nothing beyond them. What fills the rest of the word meets weights of 0."""
    k = start.k
    if isinstance(count, int):
        loaded = k.emit(f"load i{8 * count}, ptr {start.name}, align 1")
        return splat(k, loaded if count == WORD_BYTES else k.pure(f"zext i{8 * count} {loaded} to i32"), INT32)
    word = "0"
    for place in range(WORD_BYTES - 1):
        byte = k.pure(f"zext i8 {(start + dims.minimum(place, count - 1)).scalar()} to i32")
        word = k.pure(f"or i32 {word}, {k.pure(f'shl i32 {byte}, {8 * place}')}")
    return splat(k, word, INT32)
