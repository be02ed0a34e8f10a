"""The tiled GEMM, over operands that say for themselves where each element lies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from dunnock.backends.opencl.device import Limits
from dunnock.backends.opencl.expressions import Term, c_type, literal, multiply_add
from dunnock.backends.opencl.source import BARRIER, Source
from dunnock.backends.opencl.steps import Group, Steps
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import DType

_UNKNOWN_EXTENT = 256


@dataclass(frozen=True)
class Tile(Group):
    """Each work-item sums `rows` by `columns` results. With a `side`, its group of `side` by `side` items passes the
    operands through local memory, `depth` at a time."""

    rows: int
    columns: int
    side: int = 0
    depth: int = 16

    @property
    def local_bytes(self) -> int:
        return 4 * self.depth * (self.side * (self.rows + self.columns) + 2) if self.side else 0


STAGED = [Tile(256, 8, 8, 16, 8), Tile(256, 8, 4, 16), Tile(256, 4, 4, 16), Tile(64, 4, 4, 8), Tile(64, 2, 2, 8)]
DIRECT = [Tile(64, 4, 8), Tile(64, 4, 4), Tile(64, 1, 4), Tile(16, 4, 4), Tile(1, 4, 4)]


@dataclass(frozen=True)
class Factor:
    """`read(k, group, line, outer, inner)` gives an element. A line is a row on the left and a column on the right."""

    read: Callable[[Source, str, str, str, str], Term]
    is_adjacent_in_depth: bool


@dataclass(frozen=True)
class Gemm:
    """The depth is `outer` runs of `inner` elements. `write(k, sum, group, row, column)` stores a result."""

    dtype: DType
    groups: Dim
    rows: Dim
    columns: Dim
    outer: Dim
    inner: Dim
    left: Factor
    right: Factor
    write: Callable[[Source, Term, str, str, str], None]


def _ranked(gemm: Gemm, limits: Limits) -> list[Tile]:
    """By the work of the busiest compute unit, with the cost of loading set against a tile's size."""
    groups, rows, columns = (
        n if isinstance(n, int) else max(n.terms.values()) if max(n.terms.values()) >= 32 else _UNKNOWN_EXTENT
        for n in (gemm.groups, gemm.rows, gemm.columns)
    )

    def cost(tile: Tile) -> tuple[bool, bool, float]:
        height, width = (max(tile.side, 1) * n for n in (tile.rows, tile.columns))
        count = groups * math.ceil(rows / height) * math.ceil(columns / width) / (1 if tile.side else tile.size)
        each = tile.size * (tile.rows * tile.columns + 2 * (tile.rows + tile.columns))
        return bool(tile.side) != limits.has_local_memory, tile.size < 64, math.ceil(count / limits.units) * each

    fitting = (t for t in STAGED + DIRECT if t.size <= limits.group and t.local_bytes <= limits.local_bytes)
    return sorted(fitting, key=cost)


def add_gemm(steps: Steps, gemm: Gemm) -> None:
    def write(k: Source, tile: Tile) -> None:
        (_staged if tile.side else _direct)(k, tile, gemm)

    steps.add("gemm", write, _ranked(gemm, steps.limits))


class _Accumulators:
    def __init__(self, k: Source, tile: Tile, gemm: Gemm) -> None:
        self._k, self._tile, self._gemm = k, tile, gemm
        k.do(f"{c_type(gemm.dtype)} sums[{tile.rows}][{tile.columns}] = {{{{0}}}};")

    def add(self, left: list[Term], right: list[Term]) -> None:
        for (i, a), (j, b) in itertools.product(enumerate(left), enumerate(right)):
            self._k.do(f"sums[{i}][{j}] = {multiply_add(a, b, f'sums[{i}][{j}]')};")

    def write(self, group: str, first_row: str, first_column: str, spacing: int) -> None:
        k, gemm, (rows, columns) = self._k, self._gemm, (self._tile.rows, self._tile.columns)
        # A copy, so that the sums stay in registers even where the epilogue stays a loop, which compiles far sooner.
        listed = ", ".join(f"sums[{i}][{j}]" for i in range(rows) for j in range(columns))
        k.do(f"const {c_type(gemm.dtype)} results[] = {{{listed}}};")
        k.do("#pragma unroll" if self._tile.side else "#pragma unroll 1")
        with k.loop(rows * columns) as place:
            i, j = k.unflatten(place, (rows, columns))
            row, column = k.index(f"{first_row} + {i} * {spacing}"), k.index(f"{first_column} + {j} * {spacing}")
            with k.block(f"if ({row} < {k.n(gemm.rows)} && {column} < {k.n(gemm.columns)})"):
                gemm.write(k, Term(f"results[{place}]", gemm.dtype), group, row, column)


def _within(k: Source, line: str, count: Dim, multiple: int) -> str:
    """Past the end the last line is read again, and its results are dropped."""
    return k.index(line if count == count // multiple * multiple else f"min({line}, {k.n(count)} - 1)")


def _direct(k: Source, tile: Tile, gemm: Gemm) -> None:
    grid = gemm.groups, dims.ceil_div(gemm.rows, tile.rows), dims.ceil_div(gemm.columns, tile.columns)
    group, down, across = k.unflatten(k.each(dims.product(grid)), grid)
    top, start = k.index(f"{down} * {tile.rows}"), k.index(f"{across} * {tile.columns}")
    rows = [_within(k, f"{top} + {i}", gemm.rows, tile.rows) for i in range(tile.rows)]
    columns = [_within(k, f"{start} + {j}", gemm.columns, tile.columns) for j in range(tile.columns)]
    accumulators = _Accumulators(k, tile, gemm)
    with k.loop(gemm.outer) as outer, k.loop(gemm.inner) as inner:
        left, right = (
            [k.hold(factor.read(k, group, line, outer, inner)) for line in lines]
            for factor, lines in ((gemm.left, rows), (gemm.right, columns))
        )
        accumulators.add(left, right)
    accumulators.write(group, top, start, 1)


def _staged(k: Source, tile: Tile, gemm: Gemm) -> None:
    """A work-group copies `tile.depth` of both operands to local memory, multiplies them, and goes on to the next.

    Each element is thus read from global memory once for the group, and not once for each work-item that needs it.
    """
    height = tile.side * tile.rows
    width = tile.side * tile.columns
    depth = gemm.outer * gemm.inner
    grid = gemm.groups, dims.ceil_div(gemm.rows, height), dims.ceil_div(gemm.columns, width)
    k.groups = dims.product(grid)
    item = k.index("get_local_id(0)")
    group, down, across = k.unflatten(k.index("get_group_id(0)"), grid)
    top, start = k.index(f"{down} * {height}"), k.index(f"{across} * {width}")
    y, x = k.unflatten(item, (tile.side, tile.side))
    # A row of one more than its lines keeps neighbouring items in different banks.
    left, right = (k.local(c_type(gemm.dtype), tile.depth * (lines + 1)) for lines in (height, width))
    accumulators = _Accumulators(k, tile, gemm)

    def stage(factor: Factor, held: str, lines: int, first: str, count: Dim, done: str) -> None:
        for part in range(lines * tile.depth // tile.size):
            number = k.index(f"{item} + {part * tile.size}")
            if factor.is_adjacent_in_depth:
                line, step = k.unflatten(number, (lines, tile.depth))
            else:
                step, line = k.unflatten(number, (tile.depth, lines))
            place = _within(k, f"{done} + {step}", depth, tile.depth)
            runs = ["0", place] if gemm.outer == 1 else k.unflatten(place, (gemm.outer, gemm.inner))
            value = factor.read(k, group, _within(k, f"{first} + {line}", count, lines), runs[0], runs[1])
            zero = literal(0, gemm.dtype)
            k.do(f"{held}[{step} * {lines + 1} + {line}] = {done} + {step} < {k.n(depth)} ? {value} : {zero};")

    with k.loop(depth, step=tile.depth) as done:
        stage(gemm.left, left, height, top, gemm.rows, done)
        stage(gemm.right, right, width, start, gemm.columns, done)
        k.do(BARRIER)
        with k.loop(tile.depth) as step:
            a, b = (
                [
                    k.hold(Term(f"{held}[{step} * {lines + 1} + {at} + {n}]", gemm.dtype))
                    for n in range(0, lines, tile.side)
                ]
                for held, lines, at in ((left, height, y), (right, width, x))
            )
            accumulators.add(a, b)
        k.do(BARRIER)
    accumulators.write(group, f"{top} + {y}", f"{start} + {x}", tile.side)
