"""The 8-bit micro-kernels of NEON. Each loads 16 bytes of a left row at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.backends.cpu.codegen import neon
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer
from dunnock.backends.cpu.codegen.vectors import Vec
from dunnock.backends.cpu.gemm.accumulators import WORD_BYTES, Accumulators, Prefetch
from dunnock.backends.cpu.gemm.int8 import SIGN_SHIFT, Int8, partial_word
from dunnock.backends.cpu.gemm.micro_kernel import Tile, in_steps
from dunnock.backends.cpu.target import VectorUnit
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import INT8, INT16, INT32, INT64, Array

_BLOCK = neon.REGISTER_BYTES
_HALF = _BLOCK // 2


class _BlockSums(Accumulators):
    dtype = INT32

    def accumulate(
        self, rows: Sequence[Pointer], stride: Dim, panel: Pointer, depth: Dim, prefetch: Prefetch | None, unroll: int
    ) -> None:
        k = self._k
        for start, count in k.blocks(depth, _BLOCK):
            weights = panel.of(INT32) + start // WORD_BYTES * self._columns
            if isinstance(count, int):
                with k.at_lanes(_BLOCK):
                    loaded = [(row + start).load(count) for row in rows]
                self._block(loaded, count, weights)
            else:
                for offset, size in k.blocks(count, WORD_BYTES):
                    words = [partial_word(row + (start + offset), size) for row in rows]
                    self._block(words, WORD_BYTES, weights + offset // WORD_BYTES * self._columns)
            if prefetch is not None and count == _BLOCK:
                prefetch.step()

    def _block(self, left: Sequence[Vec], count: int, weights: Pointer) -> None:
        """Multiply the first `count` bytes of a register from each row."""
        raise NotImplementedError


def _signed(x: Vec) -> Vec:
    return x.reinterpreted(INT8).apply("xor", -SIGN_SHIFT)


@dataclass(frozen=True)
class DotProduct(Int8):
    """`sdot`, by lane."""

    def _operand_registers(self, unit: VectorUnit, rows: int, vectors: int) -> int:
        return rows + vectors + 1

    def cycles(self, unit: VectorUnit, rows: int, vectors: int) -> float:
        return super().cycles(unit, rows, vectors) + rows / 8  # Each row's bytes are made signed.

    def accumulators(self, k: Builder, rows: int, vectors: int, header: Pointer) -> Accumulators:
        return _DotSums(k, rows, vectors, header)

    def _add_excess(self, total: Vec, weights: Vec) -> Vec:
        return neon.matrix_product("sdot", total, weights, weights.reinterpreted(INT8).like(self._zero))


class _DotSums(_BlockSums):
    def _block(self, left: Sequence[Vec], count: int, weights: Pointer) -> None:
        words = [_signed(x).reinterpreted(INT32) for x in left]
        for lane in range(-(-count // WORD_BYTES)):
            self._step((x.spread(lane) for x in words), weights + lane * self._columns)

    def _multiply_add(self, total: Vec, element: Vec, weight: Vec) -> Vec:
        return neon.matrix_product("sdot", total, weight, element)


_PAIR_ORDER = (0, 1, 3, 2)
"""In a block's step of this number, column c meets the pairs of bytes c ^ number and 4 more. One `rev` leads from each
to the next."""
_EVEN_THEN_ODD = (0, 2, 4, 6, 1, 3, 5, 7)


def could_overflow_pairs(weights: Array) -> bool:
    """Whether `Widening` could add -128 * -128 to the same again. `weights` is [*depth, column]."""
    if weights.min(initial=0) > -SIGN_SHIFT:
        return False
    is_least = (weights == -SIGN_SHIFT).reshape(-1, weights.shape[-1])
    return any((is_least[distance:] & is_least[:-distance]).any() for distance in (2, _HALF))


@dataclass(frozen=True)
class Widening(Int8):
    """For cores without `sdot`. `smull` and `smlal` add two products in 16 bits, and `sadalp` two of those to a sum.

    So a column's lane takes bytes 0, 1, 8 and 9 of a register. Rather than broadcast them, each step of a whole block
    permutes the row's pairs of bytes, and the weights are packed to match.
    """

    adds_pairs: bool
    """Whether 16 bits always hold two products. If not, each is added by itself."""
    is_permuted: bool
    """Weights that are packed at run time keep the plain layout."""

    def _operand_registers(self, unit: VectorUnit, rows: int, vectors: int) -> int:
        return 2 * rows + 6

    def cycles(self, unit: VectorUnit, rows: int, vectors: int) -> float:
        return 2 * max(rows * vectors, 4) + rows / 2 + (vectors + 1) / 3

    def accumulators(self, k: Builder, rows: int, vectors: int, header: Pointer) -> Accumulators:
        return _WideningSums(k, rows, vectors, header, self)

    def _laid_out(self, weights: Array) -> Array:
        taps, depth, columns = weights.shape
        whole, vectors = depth // _BLOCK * _BLOCK, columns // 4
        pairs = weights[:, :whole].reshape(taps, whole // _BLOCK, 2, 4, 2, vectors, 4)
        lanes = np.arange(4)
        # Indexed as [step, lane, tap, block, half, byte, vector].
        met = pairs[:, :, :, np.array(_PAIR_ORDER)[:, None] ^ lanes, :, :, lanes]
        rest = in_steps(weights[:, whole:], WORD_BYTES)
        rest = rest.reshape(taps, rest.shape[1], vectors, 4, 2, 2).swapaxes(3, 4)
        parts = met.transpose(2, 3, 0, 6, 4, 1, 5), rest
        return np.concatenate([part.reshape(taps, part.size // taps) for part in parts], 1)

    def _add_excess(self, total: Vec, weights: Vec) -> Vec:
        shorts = weights.reinterpreted(INT16)
        pairs = shorts.apply("shift_left", 8).apply("shift_right", 8) + shorts.apply("shift_right", 8)
        return total + neon.add_pairs(total.like(0), pairs) * self._zero


class _WideningSums(_BlockSums):
    def __init__(self, k: Builder, rows: int, vectors: int, initial: Pointer, micro: Widening) -> None:
        super().__init__(k, rows, vectors, initial)
        self._micro = micro

    def _block(self, left: Sequence[Vec], count: int, weights: Pointer) -> None:
        pairs = [_signed(x).reinterpreted(INT16) for x in left]
        for step in range(-(-count // WORD_BYTES)):
            if count == _BLOCK and self._micro.is_permuted:
                if step:
                    pairs = [neon.swap_lanes(x, _PAIR_ORDER[step] ^ _PAIR_ORDER[step - 1]) for x in pairs]
                halves = [(x, x) for x in pairs]
            else:
                halves = [(x.spread(2 * step), x.spread(2 * step + 1)) for x in pairs]
            self._multiply(halves, weights + step * self._columns)

    def _multiply(self, left: Sequence[tuple[Vec, Vec]], weights: Pointer) -> None:
        """Each row gives the register whose low half is used, and the one whose high half is."""
        for vector, weight in enumerate(self._load_row(weights)):
            if not self._micro.is_permuted:
                weight = weight.reinterpreted(INT16).shuffle(_EVEN_THEN_ODD)
            for halves, row in zip(left, self._registers):
                low, high = (
                    neon.long_product(
                        *(each.reinterpreted(INT8).shuffle(range(at, at + _HALF)) for each in (x, weight))
                    )
                    for x, at in zip(halves, (0, _HALF))
                )
                for products in [low + high] if self._micro.adds_pairs else [low, high]:
                    row[vector].value = neon.add_pairs(row[vector].value, products)


@dataclass(frozen=True)
class MatrixProduct(Int8):
    """i8mm's `usmmla`, which multiplies two rows by two columns at a depth of 8. For constant weights."""

    def steps(self, depth: Dim) -> Dim:
        return 2 * dims.ceil_div(depth, _HALF)

    def tiles(self, unit: VectorUnit) -> Iterator[Tile]:
        return (tile for tile in super().tiles(unit) if tile.rows % 2 == 0)

    def _operand_registers(self, unit: VectorUnit, rows: int, vectors: int) -> int:
        return rows + 4

    def cycles(self, unit: VectorUnit, rows: int, vectors: int) -> float:
        return max((rows + rows % 2) * vectors, 8) / 4 + (vectors + rows / 2 + 1) / 4

    def accumulators(self, k: Builder, rows: int, vectors: int, header: Pointer) -> Accumulators:
        return _MatrixSums(k, rows, vectors, header)

    def _laid_out(self, weights: Array) -> Array:
        return in_steps(weights, _HALF)


class _MatrixSums(_BlockSums):
    """A pair of rows keeps a vector's first two columns in the registers of one, and its last two in the other's."""

    def __init__(self, k: Builder, rows: int, vectors: int, initial: Pointer) -> None:
        super().__init__(k, rows + rows % 2, vectors, initial)
        self._rows = rows
        for number, row in enumerate(self._registers):
            for total in row:
                total.value = _zipped(total.value, total.value, number % 2)

    def _block(self, left: Sequence[Vec], count: int, weights: Pointer) -> None:
        for half in range(-(-count // _HALF)):
            pairs = [_zipped(upper, lower, half) for upper, lower in zip(left[::2], [*left[1::2], left[-1]])]
            for number in range(2 * self._vectors):
                vector, side = divmod(number, 2)
                weight = (weights + (2 * half * self._columns + number * self._lanes)).load()
                for pair, row in zip(pairs, self._registers[side::2]):
                    row[vector].value = neon.matrix_product("usmmla", row[vector].value, pair, weight)

    def rows(self) -> Iterator[list[Vec]]:
        for row in range(self._rows):
            first, last = self._registers[row - row % 2 :][:2]
            yield [_zipped(a.value, b.value, row % 2) for a, b in zip(first, last)]


def _zipped(a: Vec, b: Vec, half: int) -> Vec:
    """That half of `a`, and then the same half of `b`."""
    return a.reinterpreted(INT64).shuffle([half, 2 + half], b.reinterpreted(INT64)).reinterpreted(a.dtype)
