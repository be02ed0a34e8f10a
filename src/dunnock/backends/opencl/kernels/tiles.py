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
from dunnock.backends.opencl.vectors import converted, lane, lanes_for, spread
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, DType
from dunnock.ir.values import Elementwise

_UNKNOWN_EXTENT = 256
_LEAST_STAGED_RESULTS, _LEAST_STAGED_COLUMNS = 1 << 15, 64
"""Below these, vector loads into registers need fewer instructions and no more memory traffic."""
_MOST_LANES, _DEPTH_LANES = 8, 4
_EXACT_TERMS = 512
"""A float holds the sum of so many products of bytes exactly, and every device multiplies floats sooner."""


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
DIRECT = [Tile(64, 4, 8), Tile(64, 4, 4), Tile(64, 1, 8), Tile(16, 4, 4), Tile(1, 4, 4)]
TALL = [Tile(64, 8, 8), Tile(64, 3, 16)]
"""For GPUs with local memory, which have more registers too."""
WIDE = [Tile(16, 6, 16), Tile(16, 4, 16), Tile(16, 4, 24), Tile(16, 8, 8), Tile(16, 1, 32)]
"""For CPUs. A GPU would spill so many sums."""


@dataclass(frozen=True)
class Factor:
    """`read(k, group, line, outer, inner, lanes)` gives a vector. A line is a left row, or a right column.

    The left's lanes run along the depth, and it has one unless it is adjacent there. The right's run along the columns.
    """

    read: Callable[[Source, str, str, str, str, int], Term]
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
    is_of_bytes: bool = False


def _likely(extent: Dim) -> int:
    """A multiple of a dynamic size is taken for a batch of one, and a bare one for a length."""
    if isinstance(extent, int):
        return extent
    return factor if (factor := max(extent.terms.values())) > 1 else _UNKNOWN_EXTENT


def _ranked(gemm: Gemm, limits: Limits) -> list[Tile]:
    """By the work of the busiest compute unit, with the cost of loading set against a tile's size."""
    groups, rows, columns = map(_likely, (gemm.groups, gemm.rows, gemm.columns))
    wants_staging = (
        limits.has_local_memory and rows * columns >= _LEAST_STAGED_RESULTS and columns >= _LEAST_STAGED_COLUMNS
    )
    lanes = lanes_for(gemm.columns, _MOST_LANES)

    def cost(tile: Tile) -> tuple[bool, bool, float]:
        height, width = (max(tile.side, 1) * n for n in (tile.rows, tile.columns))
        count = groups * math.ceil(rows / height) * math.ceil(columns / width) / (1 if tile.side else tile.size)
        if limits.is_cpu:
            vectors = tile.columns / lanes
            return bool(tile.side), tile.size == 1, count * tile.size * (tile.rows * vectors + tile.rows + vectors)
        each = tile.size * (tile.rows * tile.columns + 2 * (tile.rows + tile.columns))
        return bool(tile.side) != wants_staging, tile.size < 64, math.ceil(count / limits.units) * each

    larger = WIDE if limits.is_cpu else TALL if limits.has_local_memory else []
    tiles = STAGED + DIRECT + (larger if lanes == _MOST_LANES else [])
    return sorted((t for t in tiles if t.size <= limits.group and t.local_bytes <= limits.local_bytes), key=cost)


def add_gemm(steps: Steps, gemm: Gemm) -> None:
    def write(k: Source, tile: Tile) -> None:
        (_staged if tile.side else _direct)(k, tile, gemm)

    steps.add("gemm", write, _ranked(gemm, steps.limits), depth=gemm.outer * gemm.inner)


class _Accumulators:
    def __init__(self, k: Source, tile: Tile, gemm: Gemm) -> None:
        self._k, self._tile, self._gemm = k, tile, gemm
        k.do(f"{c_type(gemm.dtype)} sums[{tile.rows}][{tile.columns}] = {{{{0}}}};")

    def add(self, left: list[Term], right: list[Term]) -> None:
        for (i, a), (j, b) in itertools.product(enumerate(left), enumerate(right)):
            self._k.do(f"sums[{i}][{j}] = {multiply_add(a, b, f'sums[{i}][{j}]')};")

    def write(self, group: str, first_row: str, first_column: str, spacing: int) -> None:
        k, gemm, (rows, columns) = self._k, self._gemm, (self._tile.rows, self._tile.columns)
        listed = ", ".join(f"sums[{i}][{j}]" for i in range(rows) for j in range(columns))
        k.do(f"const {c_type(gemm.dtype)} results[] = {{{listed}}};")
        k.do("#pragma unroll")
        with k.loop(rows * columns) as place:
            i, j = k.unflatten(place, (rows, columns))
            row, column = k.index(f"{first_row} + {i} * {spacing}"), k.index(f"{first_column} + {j} * {spacing}")
            with k.block(f"if ({row} < {k.n(gemm.rows)} && {column} < {k.n(gemm.columns)})"):
                gemm.write(k, Term(f"results[{place}]", gemm.dtype), group, row, column)


def _within(k: Source, line: str, count: Dim, multiple: int, lanes: int = 1) -> str:
    """Past the end the last line is read again, and its results are dropped."""
    return k.index(line if count == count // multiple * multiple else f"min({line}, {k.n(count)} - {lanes})")


def _direct(k: Source, tile: Tile, gemm: Gemm) -> None:
    """Each work-item keeps its sums in vectors along the columns."""
    lanes = lanes_for(gemm.columns, math.gcd(tile.columns, _MOST_LANES))
    grid = gemm.groups, dims.ceil_div(gemm.rows, tile.rows), dims.ceil_div(gemm.columns, tile.columns)
    group, down, across = k.unflatten(k.each(dims.product(grid)), grid)
    top, start = k.index(f"{down} * {tile.rows}"), k.index(f"{across} * {tile.columns}")
    rows = [_within(k, f"{top} + {i}", gemm.rows, tile.rows) for i in range(tile.rows)]
    columns = [_within(k, f"{start} + {j}", gemm.columns, tile.columns, lanes) for j in range(0, tile.columns, lanes)]
    step = lanes_for(gemm.inner, _DEPTH_LANES) if gemm.left.is_adjacent_in_depth else 1
    working = FLOAT32 if gemm.is_of_bytes and isinstance(gemm.outer * gemm.inner, int) else gemm.dtype

    def zeros(dtype: DType) -> list[Term]:
        return [k.hold(spread(literal(0, dtype), lanes)) for _ in range(len(rows) * len(columns))]

    def multiply(sums: list[Term], outer: str, inner: str) -> None:
        left = [k.hold(converted(gemm.left.read(k, group, row, outer, inner, step), working)) for row in rows]
        for n in range(step):
            depth = k.index(f"{inner} + {n}")
            right = [k.hold(converted(gemm.right.read(k, group, at, outer, depth, lanes), working)) for at in columns]
            for total, (a, b) in zip(sums, itertools.product(left, right)):
                k.do(f"{total} = {multiply_add(lane(a, n), b, total, is_exact=gemm.is_of_bytes)};")

    if working == gemm.dtype or dims.at_least(_EXACT_TERMS, gemm.outer * gemm.inner) == 1:
        sums = zeros(working)
        with k.loop(gemm.outer) as outer, k.loop(gemm.inner, step=step) as inner:
            multiply(sums, outer, inner)
    else:
        sums = zeros(gemm.dtype)
        with k.loop(gemm.outer) as outer, k.loop(gemm.inner, step=_EXACT_TERMS) as first:
            parts, end = zeros(working), k.index(f"min({first} + {_EXACT_TERMS}, {k.n(gemm.inner)})")
            with k.block(f"for (int inner = {first}; inner < {end}; inner += {step})"):
                multiply(parts, outer, "inner")
            for total, part in zip(sums, parts):
                k.do(f"{total} = {k.render(Elementwise('add'), total, k.hold(converted(part, gemm.dtype)))};")
    # The epilogue stays a loop over a copy of the sums, which compiles far sooner.
    k.do(f"const {c_type(gemm.dtype, lanes)} results[] = {{{', '.join(str(converted(x, gemm.dtype)) for x in sums)}}};")
    k.do("#pragma unroll 1")
    with k.loop(len(sums)) as place:
        i, j = k.unflatten(place, (len(rows), len(columns)))
        row, column = k.index(f"{top} + {i}"), k.index(f"{start} + {j} * {lanes}")
        with k.block(f"if ({row} < {k.n(gemm.rows)} && {column} < {k.n(gemm.columns)})"):
            gemm.write(k, Term(f"results[{place}]", gemm.dtype, lanes), group, row, column)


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
    group, down, across = k.unflatten(k.group_number(), grid)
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
            value = factor.read(k, group, _within(k, f"{first} + {line}", count, lines), runs[0], runs[1], 1)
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
