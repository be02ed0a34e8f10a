"""The GEMM micro-kernel: a tile of accumulators that stays in registers.

At each step of the depth it loads one row of the packed panel, broadcasts one element from each left row, and does a
multiply-add for every pair. So `rows + vectors` loads feed `rows * vectors` multiply-adds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dunnock.backends.cpu.codegen import dot
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer
from dunnock.backends.cpu.codegen.vectors import Variable, Vec, literal, splat
from dunnock.backends.cpu.target import Dot
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, INT8, INT32

UNROLL = 4
BYTES_PER_WORD = 4
_LINE = 16
"""Words in a cache line."""


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


class Prefetch:
    """Fetches weights that a later task needs, spread evenly over this one so that it never waits for memory."""

    def __init__(self, start: Pointer, size: Dim, steps: Dim) -> None:
        """Cover `size` words in `steps` calls, each of which fetches at most two lines."""
        self._k = k = start.k
        self._slot = k.stack("ptr")
        # Rounding up runs a little ahead, which pays, unless it would skip lines that could all be fetched.
        self._half_step = k.hold(size // (2 * steps) + 1 - dims.equal(size, 2 * steps * _LINE))
        self._count = 1 if isinstance(self._half_step, int) and 2 * self._half_step <= _LINE else 2
        k.do(f"store ptr {start.name}, ptr {self._slot}")

    def step(self) -> None:
        position = Pointer(self._k, self._k.emit(f"load ptr, ptr {self._slot}"), FLOAT32)
        for line in range(self._count):
            (position + line * self._half_step).prefetch()
        self._k.do(f"store ptr {(position + 2 * self._half_step).name}, ptr {self._slot}")


class Accumulators:
    """A block of float32 results, held in registers."""

    _is_unrolled = True

    def __init__(
        self, k: Builder, rows: int, vectors: int, initial: Pointer | None = None, row_stride: Dim = 0
    ) -> None:
        self._k, self._vectors = k, vectors
        self._registers: list[list[Variable]] = []
        first = [literal(k, 0, FLOAT32)] * vectors
        for row in range(rows):
            if initial is not None and (row_stride != 0 or not row):
                first = self._load_row(initial + row * row_stride)
            self._registers.append([Variable(value) for value in first])

    def accumulate(
        self, rows: Sequence[Pointer], stride: Dim, panel: Pointer, depth: Dim, prefetch: Prefetch | None, unroll: int
    ) -> None:
        """Add the products of `depth` elements of each row, `stride` apart, and as many rows of the packed `panel`."""
        k = self._k
        for start, count in k.blocks(depth, unroll):
            for step in range(count) if isinstance(count, int) and self._is_unrolled else k.loop(count):
                elements = ((row + (start + step) * stride).load(stride=0) for row in rows)
                self._step(elements, panel + (start + step) * self._vectors * k.lanes)
            if prefetch is not None and count == unroll:
                prefetch.step()

    def accumulate_lanes(self, source: Pointer, stride: Dim, width: Dim, panel: Pointer, depth: Dim) -> None:
        """For one row, in which each column has a left operand of its own: `width` adjacent elements at each step."""
        k = self._k
        counts = [k.hold(dims.minimum(width - vector * k.lanes, k.lanes)) for vector in range(self._vectors)]
        for step in k.loop(depth):
            weights = self._load_row(panel + step * self._vectors * k.lanes)
            for vector, (count, weight, total) in enumerate(zip(counts, weights, self._registers[0])):
                total.value = (
                    (source + (step * stride + vector * k.lanes)).load(count).multiply_add(weight, total.value)
                )

    def _load_row(self, start: Pointer) -> list[Vec]:
        return [(start + vector * self._k.lanes).load() for vector in range(self._vectors)]

    def _step(self, elements: Iterator[Vec], panel: Pointer) -> None:
        weights = self._load_row(panel)
        for element, row in zip(elements, self._registers):
            for weight, total in zip(weights, row):
                total.value = element.multiply_add(weight, total.value)

    def rows(self) -> Iterator[list[Vec]]:
        return ([total.value for total in row] for row in self._registers)

    def store(self, destination: Pointer, row_stride: Dim) -> None:
        for row, values in enumerate(self.rows()):
            for vector, value in enumerate(values):
                (destination + (row * row_stride + vector * self._k.lanes)).store(value)


class Int8WeightAccumulators(Accumulators):
    """Float32 results, from a panel that holds a row of scales and then int8 weights."""

    def __init__(self, k: Builder, rows: int, vectors: int, scales: Pointer) -> None:
        super().__init__(k, rows, vectors)
        self._scales = scales

    def accumulate(
        self, rows: Sequence[Pointer], stride: Dim, panel: Pointer, depth: Dim, prefetch: Prefetch | None, unroll: int
    ) -> None:
        super().accumulate(rows, stride, replace(panel, dtype=INT8), depth, prefetch, unroll)

    def _load_row(self, start: Pointer) -> list[Vec]:
        return [levels.convert("sitofp", FLOAT32) for levels in super()._load_row(start)]

    def rows(self) -> Iterator[list[Vec]]:
        scales = super()._load_row(self._scales)
        return ([total * scale for total, scale in zip(row, scales)] for row in super().rows())


class BfloatAccumulators(Accumulators):
    """Float32 results. The rows are adjacent bfloat16, and a word of the panel holds one column's weights for two."""

    def accumulate(
        self, rows: Sequence[Pointer], stride: Dim, panel: Pointer, depth: Dim, prefetch: Prefetch | None, unroll: int
    ) -> None:
        words = [replace(row, dtype=INT32, alignment=2) for row in rows]
        super().accumulate(words, 1, replace(panel, dtype=INT32), depth // 2, prefetch, unroll)

    def _step(self, elements: Iterator[Vec], panel: Pointer) -> None:
        weights = self._load_row(panel)
        for element, row in zip(elements, self._registers):
            for weight, total in zip(weights, row):
                total.value = dot.bfloat_product(total.value, element, weight)


class IntegerAccumulators(Accumulators):
    """Int32 results. The rows are adjacent bytes, and a word of the panel holds one column's weights for four."""

    def __init__(self, k: Builder, rows: int, vectors: int, initial: Pointer, method: Dot) -> None:
        super().__init__(k, rows, vectors, initial)
        self._method = method
        # Given several steps at once, LLVM regroups these additions and runs out of registers.
        self._is_unrolled = rows <= 2 or method not in (Dot.MAGNITUDES, Dot.SMALL_WEIGHTS)

    def accumulate(
        self, rows: Sequence[Pointer], stride: Dim, panel: Pointer, depth: Dim, prefetch: Prefetch | None, unroll: int
    ) -> None:
        k, words = self._k, depth // BYTES_PER_WORD
        super().accumulate([replace(row, dtype=INT32, alignment=1) for row in rows], 1, panel, words, prefetch, unroll)
        rest = k.hold(depth - words * BYTES_PER_WORD, (0, BYTES_PER_WORD - 1))
        for _ in k.when(rest):
            elements = (_partial_word(row + words * BYTES_PER_WORD, rest) for row in rows)
            self._step(elements, panel + words * self._vectors * k.lanes)

    def _step(self, elements: Iterator[Vec], panel: Pointer) -> None:
        weights = [dot.split_right(self._method, weight) for weight in self._load_row(panel)]
        for element, row in zip(elements, self._registers):
            left = dot.split_left(self._method, element)
            for weight, total in zip(weights, row):
                total.value = dot.dot_product(self._method, total.value, left, weight)


def _partial_word(start: Pointer, count: Dim) -> Vec:
    """Up to three bytes, and nothing beyond them. What fills the rest of the word meets weights of zero."""
    k = start.k
    if isinstance(count, int):
        loaded = k.emit(f"load i{8 * count}, ptr {start.name}, align 1")
        return splat(k, k.pure(f"zext i{8 * count} {loaded} to i32"), INT32)
    word = "0"
    for place in range(BYTES_PER_WORD - 1):
        byte = k.pure(f"zext i8 {(start + dims.minimum(place, count - 1)).scalar()} to i32")
        word = k.pure(f"or i32 {word}, {k.pure(f'shl i32 {byte}, {8 * place}')}")
    return splat(k, word, INT32)
