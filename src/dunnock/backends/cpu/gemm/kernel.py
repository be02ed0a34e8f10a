"""The GEMM kernel. It serves convolution too, by implicit im2col: the rows of patches are read where they lie."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.backends.cpu.codegen.builder import Builder, block_length
from dunnock.backends.cpu.codegen.memory import Pointer, embedded, memo, on_stack, operand, scratch
from dunnock.backends.cpu.codegen.vectors import Vec, joined
from dunnock.backends.cpu.gemm.accumulators import UNROLL, Accumulators, Prefetch
from dunnock.backends.cpu.gemm.micro_kernel import Columns, MicroKernel, Panel, Tile, Unpacked
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.cpu.kernels.output import Output
from dunnock.backends.lowering.axes import Axes, unflatten
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.types import UINT8, DType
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
    dtype: DType
    """Bytes and bfloat16 must be adjacent."""
    border: Border | None = None
    zero_point: int = 0


@dataclass(frozen=True)
class GemmKernel(Kernel):
    """A task is one panel of columns by `block_tiles` tiles of rows. Packed weights are panels, group by group.

    The blocking has two levels. The micro-kernel keeps one tile of accumulators in registers over the whole depth, so
    each weight that it loads serves all the tile's rows. The task then takes its other tiles through the same panel,
    which is by then in the cache. A panel too deep for that is taken in `passes`.

    The groups follow one another along the result's rows, as a batch does, or along its columns.
    """

    micro: MicroKernel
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
    right_dtype: DType
    """Where it arrives at run time. A float32 product widens halves as it packs them."""
    shares_weights: bool = False
    """Whether the groups are only lines of one image, which saves finding each row's place by division."""
    passes: int = 1
    """Each takes all the tiles through its share of the taps, so that only that much of a panel need be cached."""

    @property
    def title(self) -> str:
        return self.micro.title

    @property
    def _blocks(self) -> Dim:
        return dims.ceil_div(self.rows, self.block_tiles * self.tile.rows)

    @property
    def _panels(self) -> Dim:
        return dims.ceil_div(self.columns, self.tile.columns)

    @property
    def _panel(self) -> Panel:
        return Panel(self.tile, self.left.taps.size, self.left.depth)

    @property
    def tasks(self) -> Dim:
        return self.groups * self._blocks * self._panels

    @property
    def work(self) -> Dim:
        steps = self.left.taps.size * self.micro.steps(self.left.depth)
        return self.groups * (self.rows + 4) * self._panels * self.tile.vectors * (steps + self.output.cost)

    @property
    def scratch_bytes(self) -> Dim:
        if self.unpacked is not None:
            return self.micro.panel_bytes(self._panel)
        spilled_tiles = self.block_tiles if self.passes > 1 else 0
        return spilled_tiles * self.tile.rows * self.tile.columns * self.micro.sums.itemsize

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
        self._k, self._kernel, self._tile, self._micro = k, kernel, kernel.tile, kernel.micro
        column = panel * self._tile.columns
        self._width = k.hold(block_length(kernel.columns, self._tile.columns, column), (0, self._tile.columns))
        self._first_row = 0 if kernel.groups_are_columns else group * kernel.rows
        self._first_column = column + (group * kernel.columns if kernel.groups_are_columns else 0)
        self._left = operand(k, kernel.left.slot, self._micro.left) + kernel.left.groups.offset(group)
        self._pass: Dim = 0
        self._block_row: Dim = 0
        self._stack = on_stack(k, self._tile.rows * self._tile.columns, self._micro.sums)
        self._prefetch: Prefetch | None = None
        self._panel_bytes = self._micro.panel_bytes(kernel._panel)
        number = (0 if kernel.shares_weights else group) * kernel._panels + panel
        if (layout := kernel.unpacked) is None:
            self._panel = operand(k, kernel.right_slot, UINT8) + number * self._panel_bytes
            return
        self._panel = scratch(k, UINT8)
        source = operand(k, kernel.right_slot, kernel.right_dtype) + (
            layout.groups.offset(group) + column * layout.stride
        )
        for _ in k.when(memo(k).integer() - number):
            memo(k).set_integer(number)
            columns = Columns(source, layout, self._first_column, self._width)
            self._micro.pack(k, kernel._panel, columns, self._panel.of(self._micro.sums))

    def multiply(self, block: Dim) -> None:
        k, kernel, height = self._k, self._kernel, self._tile.rows
        all_tiles, first = dims.ceil_div(kernel.rows, height), block * kernel.block_tiles
        tiles = k.hold(block_length(all_tiles, kernel.block_tiles, first), (0, kernel.block_tiles))
        whole, size = kernel.rows // height, self._panel_bytes // kernel.passes
        self._block_row = first * height
        for self._pass in k.loop(kernel.passes):
            if kernel.prefetches:
                calls = dims.maximum(self._micro.steps(kernel.left.depth) // self._micro.unroll(k.unit), 1)
                steps = tiles * (kernel.left.taps.size // kernel.passes) * calls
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
        is_cheap = output.cost <= _MOST_INLINE_COST and self._micro.sums_in_registers
        is_inline = dims.equal(self._width, width) * is_cheap * self._is_last_pass
        for _ in k.when(is_inline):
            for offset, values in enumerate(accumulators.rows()):
                self._write(row + offset, values, width)
        for _ in k.when(1 - is_inline):
            accumulators.store(self._spill(row), tile.columns)
            self._write_spilled(row, tile.rows)

    def _write(self, row: Dim, values: Sequence[Vec], width: int) -> None:
        k, lanes, output = self._k, self._tile.lanes, self._kernel.output
        writer, together = output.row(k, self._first_row + row), max(output.lanes(k), lanes)
        for column in range(0, width, together):
            count = min(together, width - column)
            value = joined(values[column // lanes : math.ceil((column + count) / lanes)])
            with k.at_lanes(value.lanes):
                writer.write(self._first_column + column, count, value)

    def _last_tile(self, row: Dim, count: Dim) -> None:
        """Where `count` varies, the least of a few heights that holds it is used, and the last row is repeated."""
        heights = _last_heights(self._kernel.rows, self._tile.rows)
        for lower, height in zip([0, *heights], heights):
            for _ in self._k.when(dims.at_least(count, lower + 1) * dims.at_least(height, count)):
                rows = [row + (at if at <= lower else dims.minimum(at, count - 1)) for at in range(height)]
                self._accumulate(rows, 2).store(self._spill(row), self._tile.columns)
        self._write_spilled(row, count)

    def _widths(self) -> Iterator[Dim]:
        """The panel's width. Without masks, a narrow last panel is worth code of its own."""
        columns, whole = self._kernel.columns, self._tile.columns
        if self._k.unit.has_masks or isinstance(self._width, int) or not isinstance(columns, int):
            yield self._width
            return
        for width in (whole, columns % whole):
            yield from (width for _ in self._k.when(dims.equal(self._width, width)))

    def _write_spilled(self, row: Dim, count: Dim) -> None:
        k, output = self._k, self._kernel.output
        for _ in k.when(self._is_last_pass):
            for width in self._widths():
                for offset in k.loop(count):
                    writer = output.row(k, self._first_row + row + offset)
                    for column, size in k.vectors(width, output.lanes(k)):
                        start = self._spill(row) + (offset * self._tile.columns + column)
                        writer.write(self._first_column + column, size, start.load(size if k.unit.is_neon else None))

    def _accumulators(self, rows: Sequence[Dim]) -> Accumulators:
        k, shape = self._k, (len(rows), self._tile.vectors)
        if self._kernel.passes == 1:
            return self._micro.accumulators(k, *shape, self._panel)
        zeros, is_first = embedded(k, np.zeros(self._tile.columns, self._micro.sums)), dims.equal(self._pass, 0)
        sums = self._spill(rows[0]).unless(is_first, zeros)
        return self._micro.resumed(k, *shape, sums, (1 - is_first) * self._tile.columns)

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
                padding = embedded(k, np.full(left.depth, left.zero_point, self._micro.left))
                pointers = [start.unless(left.border.excludes(row, tap), padding) for start, row in zip(pointers, rows)]
            number = sum(at * dims.product(left.taps.extents[axis + 1 :]) for axis, at in enumerate(tap))
            panel = self._panel + self._micro.panel_bytes(Panel(self._tile, number, left.depth))
            accumulators.accumulate(pointers, left.stride, panel, left.depth, self._prefetch, unroll)
        return accumulators
