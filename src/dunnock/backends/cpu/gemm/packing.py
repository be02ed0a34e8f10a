"""Packs a right operand that arrives at run time into the panel that the micro-kernel reads.

A float32 panel is [depth][column]. An 8-bit one is words: a row of initial accumulators, which allow for the left
operand's zero point, and then [tap][depth / 4][column] with four weights to a word.
"""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.backends.cpu.codegen import dot, functions
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer
from dunnock.backends.cpu.codegen.vectors import Variable, literal, transposed
from dunnock.backends.cpu.gemm.micro_kernel import BYTES_PER_WORD, Tile
from dunnock.backends.cpu.kernels.base import Access
from dunnock.backends.lowering.axes import Axes
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, INT32


@dataclass(frozen=True)
class Unpacked:
    """How the operand lies in memory. `stride` is from one column to the next."""

    groups: Axes
    depths: Axes
    stride: Dim


def _pack_transposed(k: Builder, tile: Tile, source: Pointer, layout: Unpacked, width: Dim, panel: Pointer) -> None:
    """The depths are adjacent. Columns beyond `width` repeat the last, and nothing reads their sums."""
    for vector in k.loop(tile.vectors):
        first = vector * k.lanes
        columns = [
            first + lane if width == tile.columns else dims.minimum(first + lane, width - 1) for lane in range(k.lanes)
        ]
        starts = [source + column * layout.stride for column in columns]
        for depth, count in k.vectors(layout.depths.size):
            for row, value in enumerate(transposed([(start + depth).load(count) for start in starts])):
                for _ in k.when(dims.at_least(count - 1, row)):
                    (panel + ((depth + row) * tile.columns + first)).store(value)


def pack_floats(k: Builder, tile: Tile, source: Pointer, layout: Unpacked, width: Dim, panel: Pointer) -> None:
    if layout.stride != 1 and layout.depths.strides == (1,):
        _pack_transposed(k, tile, source, layout, width, panel)
        return
    for depth in k.loop(layout.depths.size):
        start, destination = source + layout.depths.offset(depth), panel + depth * tile.columns
        for vector in range(tile.vectors if width != tile.columns else 0):
            (destination + vector * k.lanes).store(literal(k, 0, FLOAT32))
        for column, count in k.vectors(width):
            (destination + column).store((start + column * layout.stride).load(count, layout.stride))


@dataclass(frozen=True)
class Int4Weights:
    """A right operand of 4 bits. The rows of `scales` and `zero_points` are blocks of depth."""

    block: int
    scales: Access
    zero_points: Access


def pack_int4(
    k: Builder, tile: Tile, source: Pointer, layout: Unpacked, width: Dim, panel: Pointer, int4: Int4Weights, first: Dim
) -> None:
    """Expands one panel, which starts at the column `first`. The rows of `layout` are pairs of depths."""
    pairs = int4.block // 2
    for block in k.loop(layout.depths.size // pairs):
        for column, count in k.vectors(width):
            scale, zero = (
                functions.cast((part.row(k, block) + (first + column) * part.stride).load(count, part.stride), FLOAT32)
                for part in (int4.scales, int4.zero_points)
            )
            for pair in k.loop((block + 1) * pairs, block * pairs):
                start = source + (layout.depths.offset(pair) + column * layout.stride)
                both = start.load(count, layout.stride).convert("zext", INT32)
                for half, levels in enumerate((both.apply("and", 15), both.apply("shift_right", 4))):
                    weights = (levels.convert("sitofp", FLOAT32) - zero) * scale
                    (panel + ((2 * pair + half) * tile.columns + column)).store(weights)


def pack_bytes(
    k: Builder,
    tile: Tile,
    source: Pointer,
    layout: Unpacked,
    width: Dim,
    panel: Pointer,
    run: Dim,
    taps: Dim,
    zero: int,
) -> None:
    """`run` is the depth at each tap. Columns beyond `width` keep stale integers, whose sums nothing reads."""
    words = dims.ceil_div(run, BYTES_PER_WORD)
    nothing = literal(k, 0, INT32)
    method = k.unit.dot
    zeros = int.from_bytes(bytes([zero] * BYTES_PER_WORD), "little", signed=True)
    zero_points = dot.split_left(method, nothing.like(zeros))
    for column, count in k.vectors(width):
        excess = Variable(nothing)
        for tap, word in k.nest([(0, taps), (0, words)]):
            packed = Variable(nothing)
            for place in range(BYTES_PER_WORD):
                depth = word * BYTES_PER_WORD + place
                for _ in k.when(dims.at_least(run - 1, depth)):
                    start = source + (layout.depths.offset(tap * run + depth) + column * layout.stride)
                    loaded = start.load(count, layout.stride).convert("zext", INT32)
                    packed.value = packed.value.apply("or", loaded.apply("shift_left", 8 * place))
            (panel + ((1 + tap * words + word) * tile.columns + column)).store(packed.value)
            excess.value = dot.dot_product(method, excess.value, zero_points, dot.split_right(method, packed.value))
        (panel + column).store(-excess.value)
