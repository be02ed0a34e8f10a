"""The micro-kernels for block-wise weights, which stay packed: by floats, or by activations quantised to int8.

For each block of the depth, a panel holds every column's scale, then its offset if it has one, and then for each vector
of columns the registers of levels. A word there is one column's levels for four depths, or with 4 bits, for four in its
low nibbles and the next four in its high ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.backends.cpu.codegen import dot, functions, neon
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer, on_stack
from dunnock.backends.cpu.codegen.vectors import Variable, Vec, literal
from dunnock.backends.cpu.gemm.accumulators import WORD_BYTES, Accumulators, Prefetch
from dunnock.backends.cpu.gemm.int8 import SIGN_SHIFT
from dunnock.backends.cpu.gemm.micro_kernel import MicroKernel, Packer, Panel, Tile
from dunnock.backends.cpu.target import Dot, VectorUnit
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, INT8, INT16, INT32, UINT8, Array, DType

RUN = 32
"""The depths whose products are summed in one stretch of code. Those of 4-bit levels still fit 16 bits."""
RECORD_EXTRA = 2 * FLOAT32.itemsize
"""After each block of quantised activations stand their scale, and their scaled sum."""
_NIBBLES = 0x0F0F0F0F
_WIDEST_PANEL = 32
_MOST_ROWS = 8
_LINE_BYTES = 64
_PREFETCH_BYTES = 4096
"""How far ahead one or two rows read, since they wait for memory and not for arithmetic."""


@dataclass(frozen=True)
class Blockwise(MicroKernel):
    """A weight is (level - zero_point) * scale, or with no zero point, level * scale + offset."""

    title = "block-wise gemm"
    sums_in_registers = False

    block: int
    bits: int
    zero_point: int | None
    scale_dtype: DType
    is_signed: bool
    """Whether 8-bit levels are stored less 128. Otherwise none is above 127, or the instruction takes them unsigned."""

    def steps(self, depth: Dim) -> Dim:
        return depth // WORD_BYTES

    @property
    def _table_bytes(self) -> int:
        """Of one column's scale and offset."""
        return self.scale_dtype.itemsize * (1 + (self.zero_point is None))

    @property
    def _level_bytes(self) -> int:
        return self.block * self.bits // 8

    def panel_bytes(self, panel: Panel) -> Dim:
        return panel.tile.columns * panel.taps * (panel.depth // self.block) * (self._table_bytes + self._level_bytes)

    def tiles(self, unit: VectorUnit) -> Iterator[Tile]:
        widths = (vectors for vectors in (8, 4, 2, 1) if vectors <= max(_WIDEST_PANEL // unit.lanes, 4))
        return (Tile(rows, vectors, unit.lanes) for vectors in widths for rows in range(_MOST_ROWS, 0, -1))

    def cycles(self, unit: VectorUnit, rows: int, vectors: int) -> float:
        return (rows + 1) * vectors + 0.1

    def accumulators(self, k: Builder, rows: int, vectors: int, header: Pointer) -> Accumulators:
        return _FloatSums(k, rows, vectors, self)

    def block_packer(self, packed: Array, scales: Array, offsets: Array | None, panel: Panel) -> Packer:
        """`packed` is [columns, bytes], and the others [columns, blocks]."""
        (columns, blocks), tile = scales.shape, panel.tile
        size = self.panel_bytes(panel)
        assert isinstance(size, int)

        def part(whole: Array, number: int) -> Array:
            own = whole[number * tile.columns :][: tile.columns]
            return np.pad(own, [(0, tile.columns - len(own)), (0, 0)]) if len(own) < tile.columns else own

        def fill(destination: Array) -> None:
            for number, words in enumerate(destination):
                tables = [part(x, number).T.astype(self.scale_dtype, "C") for x in (scales, offsets) if x is not None]
                levels = self._words(part(packed, number)).reshape(tile.vectors, tile.lanes, blocks, -1)
                ordered = np.ascontiguousarray(levels.transpose(2, 0, 3, 1)).reshape(blocks, -1)
                words.view(UINT8)[...] = np.concatenate([x.view(UINT8) for x in (*tables, ordered)], 1).ravel()

        return (math.ceil(columns / tile.columns), size // WORD_BYTES), fill

    def _words(self, packed: Array) -> Array:
        if self.bits == 8:
            return np.ascontiguousarray(packed ^ np.uint8(SIGN_SHIFT * self.is_signed)).view(INT32)
        # The eight nibbles of a word go from the order 01234567 to 04152637.
        words: Array = np.ascontiguousarray(packed).view(np.uint32)
        for shift, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
            swapped = (words ^ words >> shift) & mask
            words = words ^ swapped ^ swapped << shift
        return words


@dataclass(frozen=True)
class QuantizedBlockwise(Blockwise):
    """Its left operand is what `BlockQuantizeKernel` writes."""

    title = "8-bit block-wise gemm"
    left = UINT8

    def accumulators(self, k: Builder, rows: int, vectors: int, header: Pointer) -> Accumulators:
        return _IntegerSums(k, rows, vectors, self)


class _BlockSums(Accumulators):
    """The totals wait in memory, which is cheap at once for each block, and lets the vectors share their code."""

    def __init__(self, k: Builder, rows: int, vectors: int, micro: Blockwise) -> None:
        super().__init__(k, 0, vectors)
        self._micro = micro
        self._height = rows
        self._totals = on_stack(k, rows * self._columns)
        for number in k.loop(rows * vectors):
            (self._totals + number * k.lanes).store(literal(k, 0, FLOAT32))

    def accumulate(
        self, rows: Sequence[Pointer], stride: Dim, panel: Pointer, depth: Dim, prefetch: Prefetch | None, unroll: int
    ) -> None:
        k, micro = self._k, self._micro
        for block in k.loop(depth // micro.block):
            start = panel + block * self._columns * (micro._table_bytes + micro._level_bytes)
            tables = start.of(micro.scale_dtype)
            if len(rows) <= 2:
                (start + _PREFETCH_BYTES).prefetch()
            for vector in k.loop(self._vectors):
                column = vector * k.lanes
                levels = start + (self._columns * micro._table_bytes + column * micro._level_bytes)
                for offset in range(0, k.lanes * micro._level_bytes if len(rows) <= 2 else 0, _LINE_BYTES):
                    (levels + (_PREFETCH_BYTES + offset)).prefetch()
                scale = functions.cast((tables + column).load(), FLOAT32)
                has_offsets = micro.zero_point is None
                offsets = functions.cast((tables + (self._columns + column)).load(), FLOAT32) if has_offsets else None
                totals = [self._totals + (row * self._columns + column) for row in range(len(rows))]
                self._block(rows, block, levels.of(INT32), scale, offsets, totals)

    def _block(
        self,
        rows: Sequence[Pointer],
        block: Dim,
        levels: Pointer,
        scale: Vec,
        offset: Vec | None,
        totals: list[Pointer],
    ) -> None:
        raise NotImplementedError

    def _runs(self, levels: Pointer) -> Iterator[tuple[Dim, Iterator[Vec]]]:
        """The first depth of each run of a block, and its levels: a byte each, for four depths at a time."""
        micro, size = self._micro, min(self._micro.block, RUN)
        registers = size * micro.bits // (8 * WORD_BYTES)

        def quartets(run: Dim) -> Iterator[Vec]:
            for register in range(registers):
                words = (levels + (run * registers + register) * self._lanes).load()
                if micro.bits == 8:
                    yield words
                    continue
                yield words.apply("and", _NIBBLES)
                shifted = words.reinterpreted(UINT8 if self._k.unit.is_neon else INT32).apply("shift_right", 4)
                yield shifted.reinterpreted(INT32) if self._k.unit.is_neon else shifted.apply("and", _NIBBLES)

        return ((run * size, quartets(run)) for run in self._k.loop(micro.block // size))

    def rows(self) -> Iterator[list[Vec]]:
        return (self._load_row(self._totals + row * self._columns) for row in range(self._height))


class _FloatSums(_BlockSums):
    def _block(
        self,
        rows: Sequence[Pointer],
        block: Dim,
        levels: Pointer,
        scale: Vec,
        offset: Vec | None,
        totals: list[Pointer],
    ) -> None:
        micro = self._micro
        offset = scale * -(micro.zero_point or 0) if offset is None else offset
        # With few rows, a sum for each place in a word hides the latency.
        chains = WORD_BYTES if len(rows) <= 2 else 1
        sums = [[Variable(scale.like(0)) for _ in range(chains)] for _ in rows]
        for first, quartets in self._runs(levels):
            for number, words in enumerate(quartets):
                for place in range(WORD_BYTES):
                    level = words.apply("shift_left", 24 - 8 * place).apply("shift_right", 24)
                    weight = level.convert("sitofp", FLOAT32).multiply_add(scale, offset)
                    for row, own in zip(rows, sums):
                        element = (row + (block * micro.block + first + WORD_BYTES * number + place)).load(stride=0)
                        own[place % chains].value = element.multiply_add(weight, own[place % chains].value)
        for total, own in zip(totals, sums):
            total.store(sum((each.value for each in own), total.load()))


class _IntegerSums(_BlockSums):
    def _block(
        self,
        rows: Sequence[Pointer],
        block: Dim,
        levels: Pointer,
        scale: Vec,
        offset: Vec | None,
        totals: list[Pointer],
    ) -> None:
        k, size = self._k, self._micro.block
        records = [row + block * (size + RECORD_EXTRA) for row in rows]
        sums = [Variable(literal(k, 0, INT32)) for _ in rows]
        for first, quartets in self._runs(levels):
            self._run([(record + first).of(INT32) for record in records], quartets, sums)
        for record, own, total in zip(records, sums, totals):
            step, excess = ((record + size).of(FLOAT32) + place for place in range(2))
            products = own.value.convert("sitofp", FLOAT32)
            if offset is None:
                total.store(
                    products.multiply_add(step.load(stride=0), excess.load(stride=0)).multiply_add(scale, total.load())
                )
            else:
                shifted = offset.multiply_add(excess.load(stride=0), total.load())
                total.store((products * step.load(stride=0)).multiply_add(scale, shifted))

    def _run(self, rows: Sequence[Pointer], quartets: Iterator[Vec], sums: Sequence[Variable]) -> None:
        k, micro = self._k, self._micro
        method = Dot.SDOT if k.unit.dot is Dot.I8MM else k.unit.dot
        is_narrow = micro.bits == 4 and method in (Dot.WIDENING, Dot.MAGNITUDES)
        shorts: list[Vec | None] = [None] * len(rows)
        loaded: list[Vec] = []
        for number, weights in enumerate(quartets):
            if method is Dot.SDOT and not number % k.lanes:
                loaded = [(row + number).load() for row in rows]
            for place, (row, total) in enumerate(zip(rows, sums)):
                x = loaded[place].spread(number % k.lanes) if loaded else (row + number).load(stride=0)
                if method is Dot.SDOT:
                    total.value = neon.matrix_product("sdot", total.value, weights, x)
                elif method not in (Dot.WIDENING, Dot.MAGNITUDES):
                    total.value = dot.dot_product(
                        method, total.value, dot.split_left(method, weights), dot.split_right(method, x)
                    )
                elif is_narrow:
                    earlier, products = shorts[place], _short_products(weights, x, is_signed=False)
                    shorts[place] = products if earlier is None else _kept(earlier + products)
                else:
                    total.value = total.value + _widened(_short_products(weights, x, is_signed=micro.is_signed))
        for total, own in zip(sums, shorts):
            if own is not None:
                total.value = total.value + _widened(own)


def _kept(shorts: Vec) -> Vec:
    """Stops LLVM from regrouping a run's additions, for which it would hold every product at once."""
    k = shorts.k
    if k.unit.is_neon:
        return shorts
    return Vec(k, k.emit(f'call {shorts.type} asm "", "=x,0"({shorts})'), INT16, shorts.lanes)


def _short_products(weights: Vec, x: Vec, *, is_signed: bool) -> Vec:
    """Int16 lanes that `_widened` adds up by column."""
    k, (w, a) = x.k, (each.reinterpreted(INT8) for each in (weights, x))
    if k.unit.is_neon:
        return neon.long_product(w, a)
    if is_signed:
        a = Vec(k, k.call(a.type, "llvm.x86.avx2.psign.b", a.typed, w.typed), INT8, a.lanes)
        w = Vec(k, k.call(w.type, f"llvm.abs.v{w.lanes}i8", w.typed, ("i1", "false")), INT8, w.lanes)
    return Vec(k, k.call("<16 x i16>", "llvm.x86.avx2.pmadd.ub.sw", w.typed, a.typed), INT16, 16)


def _widened(shorts: Vec) -> Vec:
    k = shorts.k
    if not k.unit.is_neon:
        return Vec(k, k.call("<8 x i32>", "llvm.x86.avx2.pmadd.wd", shorts.typed, shorts.like(1).typed), INT32)
    nothing = literal(k, 0, INT32)
    low, high = (neon.add_pairs(nothing, shorts.shuffle(range(start, start + 8))) for start in (0, 8))
    return low.shuffle([0, 2, 4, 6], high) + low.shuffle([1, 3, 5, 7], high)
