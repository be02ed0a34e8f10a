"""A tile of sums that stays in registers.

At each step of the depth it loads one row of the packed panel, broadcasts one element from each left row, and does a
multiply-add for every pair. So `rows + vectors` loads feed `rows * vectors` multiply-adds. Where the core multiplies by
lane, one load from each left row serves a whole vector's worth of steps.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer
from dunnock.backends.cpu.codegen.vectors import Variable, Vec, literal
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, DType

UNROLL = 4
WORD_BYTES = 4
_LINE = 16
"""Words in a cache line."""


class Prefetch:
    """Fetches weights that a later task needs, spread evenly over this one so that it never waits for memory."""

    def __init__(self, start: Pointer, size: Dim, steps: Dim) -> None:
        """Cover `size` bytes in `steps` calls, each of which fetches at most two lines."""
        self._k = k = start.k
        self._slot = k.stack("ptr")
        words = size // WORD_BYTES
        # Rounding up runs a little ahead, which pays, unless it would skip lines that could all be fetched.
        self._half_step = k.hold(words // (2 * steps) + 1 - dims.equal(words, 2 * steps * _LINE))
        self._count = 1 if isinstance(self._half_step, int) and 2 * self._half_step <= _LINE else 2
        k.do(f"store ptr {start.name}, ptr {self._slot}")

    def step(self) -> None:
        position = Pointer(self._k, self._k.emit(f"load ptr, ptr {self._slot}"), FLOAT32)
        for line in range(self._count):
            (position + line * self._half_step).prefetch()
        self._k.do(f"store ptr {(position + 2 * self._half_step).name}, ptr {self._slot}")


class Accumulators:
    """Sums of `dtype`, from a panel of the same type. Other formats change how a step loads and multiplies."""

    dtype: DType = FLOAT32
    _is_unrolled = True

    def __init__(
        self, k: Builder, rows: int, vectors: int, initial: Pointer | None = None, row_stride: Dim = 0
    ) -> None:
        self._k = k
        self._vectors = vectors
        self._lanes = k.unit.lanes_of(self.dtype)
        self._registers: list[list[Variable]] = []
        with k.at_lanes(self._lanes):
            first = [literal(k, 0, self.dtype)] * vectors
        for row in range(rows):
            if initial is not None and (row_stride != 0 or not row):
                first = self._load_row(initial.of(self.dtype) + row * row_stride)
            self._registers.append([Variable(value) for value in first])

    @property
    def _columns(self) -> int:
        return self._vectors * self._lanes

    def accumulate(
        self, rows: Sequence[Pointer], stride: Dim, panel: Pointer, depth: Dim, prefetch: Prefetch | None, unroll: int
    ) -> None:
        """Add the products of `depth` elements of each row, `stride` apart, and as many rows of the packed `panel`."""
        self._steps(rows, stride, panel.of(self.dtype), depth, prefetch, unroll)

    def _steps(
        self, rows: Sequence[Pointer], stride: Dim, panel: Pointer, count: Dim, prefetch: Prefetch | None, unroll: int
    ) -> None:
        k = self._k
        is_by_lane = k.unit.multiplies_by_lane and stride == 1
        unroll = self._lanes if is_by_lane else unroll
        with k.at_lanes(self._lanes):
            for start, size in k.blocks(count, unroll):
                if is_by_lane and isinstance(size, int) and size > 1:
                    loaded = [(row + start).load(size) for row in rows]
                    for lane in range(size):
                        self._step((x.spread(lane) for x in loaded), panel + (start + lane) * self._columns)
                else:
                    for step in range(size) if isinstance(size, int) and self._is_unrolled else k.loop(size):
                        elements = ((row + (start + step) * stride).load(stride=0) for row in rows)
                        self._step(elements, panel + (start + step) * self._columns)
                if prefetch is not None and size == unroll:
                    prefetch.step()

    def accumulate_lanes(self, source: Pointer, stride: Dim, width: Dim, panel: Pointer, depth: Dim) -> None:
        """For one row, in which each column has a left operand of its own: `width` adjacent elements at each step."""
        k = self._k
        counts = [k.hold(dims.minimum(width - vector * k.lanes, k.lanes)) for vector in range(self._vectors)]
        for step in k.loop(depth):
            weights = self._load_row(panel + step * self._columns)
            for vector, (count, weight, total) in enumerate(zip(counts, weights, self._registers[0])):
                elements = (source + (step * stride + vector * k.lanes)).load(count)
                total.value = elements.multiply_add(weight, total.value)

    def _load_row(self, start: Pointer) -> list[Vec]:
        with self._k.at_lanes(self._lanes):
            return [(start + vector * self._lanes).load() for vector in range(self._vectors)]

    def _weights(self, start: Pointer) -> list[Vec]:
        return self._load_row(start)

    def _multiply_add(self, total: Vec, element: Vec, weight: Vec) -> Vec:
        return element.multiply_add(weight, total)

    def _step(self, elements: Iterable[Vec], panel: Pointer) -> None:
        weights = self._weights(panel)
        for element, row in zip(elements, self._registers):
            for weight, total in zip(weights, row):
                total.value = self._multiply_add(total.value, element, weight)

    def rows(self) -> Iterator[list[Vec]]:
        return ([total.value for total in row] for row in self._registers)

    def store(self, destination: Pointer, row_stride: Dim) -> None:
        for row, values in enumerate(self.rows()):
            for vector, value in enumerate(values):
                (destination + (row * row_stride + vector * self._lanes)).store(value)
