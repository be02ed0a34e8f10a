"""The GEMM kernel. It serves convolution too, by implicit im2col: the rows of patches are read where they lie."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.backends.cpu.codegen.builder import Builder, block_length
from dunnock.backends.cpu.codegen.memory import Pointer, embedded, memo, on_stack, operand, scratch
from dunnock.backends.cpu.gemm.micro_kernel import (
    BYTES_PER_WORD,
    UNROLL,
    Accumulators,
    BfloatAccumulators,
    Int8WeightAccumulators,
    IntegerAccumulators,
    Prefetch,
    Tile,
)
from dunnock.backends.cpu.gemm.packing import Int4Weights, Unpacked, pack_bytes, pack_floats, pack_int4
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.cpu.kernels.output import Output
from dunnock.backends.cpu.target import Dot
from dunnock.backends.lowering.axes import Axes, unflatten
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.types import FLOAT32, INT16, INT32, UINT8, DType
from dunnock.ops.window import Window

_MOST_INLINE_COST = 10
"""A dearer epilogue is emitted once, in a loop, and not for each register."""


@dataclass(frozen=True)
class Border:
    """Tells which taps of a padded convolution fall outside its input."""

    window: Window
    extents: Shape
    positions: Shape

    def excludes(self, row: Dim, tap: Sequence[Dim]) -> Dim:
        _, *place = unflatten(row, (0, *self.positions))
        inside: Dim = 1
        for axis, extent, position, offset in zip(self.window, self.extents, place, tap):
            if axis.is_padded:
                coordinate = position * axis.stride - axis.before + offset * axis.dilation
                inside = inside * dims.at_least(coordinate, 0) * dims.at_least(extent - 1, coordinate)
        return 1 - inside


@dataclass(frozen=True)
class Im2col:
    """The left operand. Each row is read as `depth` elements, `stride` apart, at each of its taps."""

    slot: int
    groups: Axes
    rows: Axes
    taps: Axes
    depth: Dim
    stride: Dim
    border: Border | None = None
    zero_point: int | None = None
    """Set where the elements are bytes, which must then be adjacent."""
    is_bfloat: bool = False
    """Such elements are adjacent too, and `depth` is even."""

    @property
    def dtype(self) -> DType:
        return INT16 if self.is_bfloat else FLOAT32 if self.zero_point is None else UINT8

    @property
    def steps(self) -> Dim:
        """The rows of a panel that one tap is multiplied by."""
        return dims.ceil_div(self.depth, BYTES_PER_WORD // self.dtype.itemsize)

    @property
    def header_rows(self) -> int:
        return int(self.zero_point is not None)


@dataclass(frozen=True)
class GemmKernel(Kernel):
    """A task is one panel of columns by `block_tiles` tiles of rows. Packed weights are panels, group by group.

    The blocking has two levels. The micro-kernel keeps one tile of accumulators in registers over the whole depth, so
    each weight that it loads serves all the tile's rows. The task then takes its other tiles through the same panel,
    which is by then in the cache. A panel too deep for that is taken in `passes`.

    The groups follow one another along the result's rows, as a batch does, or along its columns.
    """

    tile: Tile
    groups: Dim
    groups_are_columns: bool
    rows: Dim
    columns: Dim
    block_tiles: int
    left: Im2col
    right_slot: int
    unpacked: Unpacked | None
    prefetches: bool
    output: Output
    int4: Int4Weights | None = None
    shares_weights: bool = False
    """Whether the groups are only lines of one image, which saves finding each row's place by division."""
    passes: int = 1
    """Each takes all the tiles through its share of the taps, so that only that much of a panel need be cached."""
    has_byte_weights: bool = False
    dot: Dot | None = None
    """Set for 8 bits."""

    @property
    def title(self) -> str:
        if self.left.is_bfloat:
            return "bfloat16 gemm"
        return "gemm" if self.left.zero_point is None else "8-bit gemm"

    @property
    def _blocks(self) -> Dim:
        return dims.ceil_div(self.rows, self.block_tiles * self.tile.rows)

    @property
    def _panels(self) -> Dim:
        return dims.ceil_div(self.columns, self.tile.columns)

    @property
    def _depth(self) -> Dim:
        return self.left.header_rows + self.left.taps.size * self.left.steps

    @property
    def _panel_size(self) -> Dim:
        if self.has_byte_weights:
            return self.tile.columns + self._depth * (self.tile.columns // BYTES_PER_WORD)
        return self._depth * self.tile.columns

    @property
    def tasks(self) -> Dim:
        return self.groups * self._blocks * self._panels

    @property
    def work(self) -> Dim:
        return self.groups * (self.rows + 4) * self._panels * self.tile.vectors * (self._depth + self.output.cost)

    @property
    def scratch_bytes(self) -> Dim:
        if self.unpacked is None:
            spilled_tiles = self.block_tiles if self.passes > 1 else 0
            return spilled_tiles * self.tile.rows * self.tile.columns * FLOAT32.itemsize
        depth = self._depth if self.int4 is None else 2 * self.unpacked.depths.size
        return depth * self.tile.columns * FLOAT32.itemsize

    def emit(self, k: Builder) -> None:
        for task in k.tasks(self.tasks):
            extents = (self.groups, self._blocks, self._panels)
            group, block, panel = (
                0 if extent == 1 else k.hold(coordinate, (0, dims.bounds(extent)[1] - 1))
                for coordinate, extent in zip(unflatten(task, extents), extents)
            )
            _Task(k, self, group, panel).multiply(block)


def _last_heights(rows: Dim, height: int) -> list[int]:
    if isinstance(rows, int):
        return [rows % height]
    factor = math.gcd(height, *rows.terms.values())
    possible = range(factor, height, factor)
    return [rest for rest in possible if rest in (1, 2, 4, possible[-1]) or len(possible) < 4]


class _Task:
    def __init__(self, k: Builder, kernel: GemmKernel, group: Dim, panel: Dim) -> None:
        self._k, self._kernel, self._tile = k, kernel, kernel.tile
        column = panel * self._tile.columns
        self._width = k.hold(block_length(kernel.columns, self._tile.columns, column), (0, self._tile.columns))
        self._first_row = 0 if kernel.groups_are_columns else group * kernel.rows
        self._first_column = column + (group * kernel.columns if kernel.groups_are_columns else 0)
        self._left = operand(k, kernel.left.slot, kernel.left.dtype) + kernel.left.groups.offset(group)
        word = FLOAT32 if kernel.left.zero_point is None else INT32
        self._pass: Dim = 0
        self._block_row: Dim = 0
        self._stack = on_stack(k, self._tile.rows * self._tile.columns, word)
        self._prefetch: Prefetch | None = None
        right = operand(
            k, kernel.right_slot, word if kernel.unpacked is None else UINT8 if kernel.int4 else kernel.left.dtype
        )
        if kernel.unpacked is None:
            self._panel = (
                right + ((0 if kernel.shares_weights else group) * kernel._panels + panel) * kernel._panel_size
            )
        else:
            self._panel = scratch(k, word)
            source = right + (kernel.unpacked.groups.offset(group) + column * kernel.unpacked.stride)
            self._pack(source, kernel.unpacked, group * kernel._panels + panel)

    def _pack(self, source: Pointer, layout: Unpacked, number: Dim) -> None:
        k, left = self._k, self._kernel.left
        for _ in k.when(k.integer(memo(k).scalar()) - number):
            memo(k).set_scalar(k.index(number))
            if (int4 := self._kernel.int4) is not None:
                pack_int4(k, self._tile, source, layout, self._width, self._panel, int4, self._first_column)
            elif left.zero_point is None:
                pack_floats(k, self._tile, source, layout, self._width, self._panel)
            else:
                pack_bytes(
                    k, self._tile, source, layout, self._width, self._panel, left.depth, left.taps.size, left.zero_point
                )

    def multiply(self, block: Dim) -> None:
        k, kernel, height = self._k, self._kernel, self._tile.rows
        all_tiles, first = dims.ceil_div(kernel.rows, height), block * kernel.block_tiles
        tiles = k.hold(block_length(all_tiles, kernel.block_tiles, first), (0, kernel.block_tiles))
        whole, size = kernel.rows // height, kernel._panel_size // kernel.passes
        self._block_row = first * height
        for self._pass in k.loop(kernel.passes):
            if kernel.prefetches:
                steps = tiles * (kernel.left.taps.size // kernel.passes) * dims.maximum(kernel.left.steps // UNROLL, 1)
                self._prefetch = Prefetch(self._panel + (self._pass + 1) * size, size, steps)
            for tile in k.loop(dims.minimum(first + tiles, whole) if whole != all_tiles else first + tiles, first):
                self._whole_tile(tile * height)
            if whole != all_tiles:
                for _ in k.when(dims.at_least(first + tiles - 1, whole)):
                    self._last_tile(whole * height, k.hold(kernel.rows - whole * height, (1, height - 1)))

    @property
    def _is_last_pass(self) -> Dim:
        return dims.equal(self._pass, self._kernel.passes - 1)

    def _spill(self, row: Dim) -> Pointer:
        """Where the accumulators of the tile at `row` wait for the next pass, or for the epilogue."""
        if self._kernel.passes == 1:
            return self._stack
        return scratch(self._k, self._stack.dtype) + (row - self._block_row) * self._tile.columns

    def _whole_tile(self, row: Dim) -> None:
        k, tile, output = self._k, self._tile, self._kernel.output
        accumulators = self._accumulate([row + offset for offset in range(tile.rows)], UNROLL)
        width = self._width if isinstance(self._width, int) else tile.columns
        is_inline = dims.equal(self._width, width) * (output.cost <= _MOST_INLINE_COST) * self._is_last_pass
        for _ in k.when(is_inline):
            for offset, values in enumerate(accumulators.rows()):
                writer = output.row(k, self._first_row + row + offset)
                for column, value in zip(range(0, width, k.lanes), values):
                    writer.write(self._first_column + column, min(k.lanes, width - column), value)
        for _ in k.when(1 - is_inline):
            accumulators.store(self._spill(row), tile.columns)
            self._write_spilled(row, tile.rows)

    def _last_tile(self, row: Dim, count: Dim) -> None:
        """Where `count` varies, the least of a few heights that holds it is used, and the last row is repeated."""
        heights = _last_heights(self._kernel.rows, self._tile.rows)
        for lower, height in zip([0, *heights], heights):
            for _ in self._k.when(dims.at_least(count, lower + 1) * dims.at_least(height, count)):
                rows = [row + (at if at <= lower else dims.minimum(at, count - 1)) for at in range(height)]
                self._accumulate(rows, 2).store(self._spill(row), self._tile.columns)
        self._write_spilled(row, count)

    def _write_spilled(self, row: Dim, count: Dim) -> None:
        k = self._k
        for _ in k.when(self._is_last_pass):
            for offset in k.loop(count):
                writer = self._kernel.output.row(k, self._first_row + row + offset)
                for column, size in k.vectors(self._width):
                    value = (self._spill(row) + (offset * self._tile.columns + column)).load()
                    writer.write(self._first_column + column, size, value)

    def _accumulators(self, rows: Sequence[Dim]) -> Accumulators:
        k, kernel, shape = self._k, self._kernel, (len(rows), self._tile.vectors)
        if kernel.dot is not None:
            return IntegerAccumulators(k, *shape, self._panel, kernel.dot)
        if kernel.left.is_bfloat:
            return BfloatAccumulators(k, *shape)
        if kernel.has_byte_weights:
            return Int8WeightAccumulators(k, *shape, self._panel)
        if kernel.passes == 1:
            return Accumulators(k, *shape)
        zeros, is_first = embedded(k, np.zeros(self._tile.columns, FLOAT32)), dims.equal(self._pass, 0)
        return Accumulators(
            k, *shape, self._spill(rows[0]).unless(is_first, zeros), (1 - is_first) * self._tile.columns
        )

    def _taps(self) -> Iterator[Sequence[Dim]]:
        k, taps, passes = self._k, self._kernel.left.taps, self._kernel.passes
        if passes == 1:
            return k.nest([(0, extent) for extent in taps.extents])
        share = taps.size // passes
        return (list(map(k.hold, unflatten(self._pass * share + tap, taps.extents))) for tap in k.loop(share))

    def _accumulate(self, rows: Sequence[Dim], unroll: int) -> Accumulators:
        k, left, accumulators = self._k, self._kernel.left, self._accumulators(rows)
        starts = [self._left + left.rows.offset(row) for row in rows]
        for tap in self._taps():
            pointers = [start + left.taps.offset_at(tap) for start in starts]
            if left.border is not None:
                assert isinstance(left.depth, int) and left.stride == 1
                padding = embedded(k, np.full(left.depth, left.zero_point or 0, left.dtype))
                pointers = [start.unless(left.border.excludes(row, tap), padding) for start, row in zip(pointers, rows)]
            number = sum(at * dims.product(left.taps.extents[axis + 1 :]) for axis, at in enumerate(tap))
            header_rows = 1 if self._kernel.has_byte_weights else left.header_rows  # Their scales come first.
            panel = self._panel + (header_rows + number * left.steps) * self._tile.columns
            accumulators.accumulate(pointers, left.stride, panel, left.depth, self._prefetch, unroll)
        return accumulators
