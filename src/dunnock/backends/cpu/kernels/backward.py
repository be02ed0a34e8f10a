"""The kernels of the gradients of convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dunnock.backends.cpu.codegen import functions
from dunnock.backends.cpu.codegen.builder import Builder, block_length
from dunnock.backends.cpu.codegen.memory import Pointer, operand, scratch
from dunnock.backends.cpu.codegen.vectors import Variable, literal, splat
from dunnock.backends.cpu.gemm.accumulators import Accumulators
from dunnock.backends.cpu.gemm.micro_kernel import Tile
from dunnock.backends.cpu.kernels.base import Access, Kernel
from dunnock.backends.cpu.kernels.output import Output
from dunnock.backends.cpu.kernels.window import taps_inside
from dunnock.backends.lowering.axes import unflatten
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.types import FLOAT32, INT32
from dunnock.ops.window import Window

_CHUNK_FLOATS = 6144
"""Of the gradient, held in the first-level cache while all of a task's tiles are multiplied by it."""


@dataclass(frozen=True)
class Image:
    """A channels-last operand that a window slides over. `extents` are its batch and spatial ones."""

    slot: int
    extents: Shape
    strides: Shape
    window: Window

    @property
    def positions(self) -> Shape:
        return (self.extents[0], *(axis.positions(extent) for axis, extent in zip(self.window, self.extents[1:])))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.window)

    def under(self, k: Builder, position: Dim) -> Iterator[tuple[Dim, Pointer]]:
        """The number and the pixel of each tap that falls on the image, for the window at a flat position."""
        image, *place = map(k.hold, unflatten(position, self.positions))
        origins = [at * axis.stride - axis.before for at, axis in zip(place, self.window)]
        for tap in k.nest([taps_inside(k, *each) for each in zip(self.window, origins, self.extents[1:])]):
            coordinates = (image, *(origin + at * axis.dilation for origin, at, axis in zip(origins, tap, self.window)))
            number = sum(at * math.prod(self.sizes[axis + 1 :]) for axis, at in enumerate(tap))
            yield number, self.pixel(k, coordinates)

    def pixel(self, k: Builder, coordinates: Sequence[Dim]) -> Pointer:
        return operand(k, self.slot, FLOAT32) + sum(at * stride for at, stride in zip(coordinates, self.strides))


@dataclass(frozen=True)
class WeightGradientKernel(Kernel):
    """A task is one panel of a group's filters, by `block` tiles; a tile is some of the group's channels at one tap.

    The sum runs over every pixel, a few lines at a time, and waits in scratch in between. In a depthwise layer the
    columns are channels too, and a tile has one row.
    """

    image: Image
    gradient: Access
    tile: Tile
    block: int
    groups: int
    channels: int
    filters: int
    is_depthwise: bool
    output: Output

    @property
    def _grid(self) -> Shape:
        tiles = math.ceil(self.channels / self.tile.rows) * math.prod(self.image.sizes)
        return self.groups, math.ceil(self.filters / self.tile.columns), math.ceil(tiles / self.block)

    @property
    def _chunk_lines(self) -> Dim:
        return dims.maximum(_CHUNK_FLOATS // dims.maximum(self.image.positions[-1] * self.tile.columns, 1), 1)

    @property
    def _sums_size(self) -> int:
        return self.block * self.tile.rows * self.tile.columns

    @property
    def tasks(self) -> Dim:
        return dims.product(self._grid)

    @property
    def work(self) -> Dim:
        return self.tasks * self._sums_size // self.tile.lanes * dims.product(self.image.positions)

    @property
    def scratch_bytes(self) -> Dim:
        return (self._sums_size + self._chunk_lines * self.image.positions[-1] * self.tile.columns) * FLOAT32.itemsize

    def emit(self, k: Builder) -> None:
        """Clear a task's accumulators, add to them a chunk of lines at a time, and write them out.

        A chunk of the gradient is packed once and serves all the task's tiles, so it is sized to stay in the cache.
        """
        tile = self.tile
        sums = scratch(k)
        taps = math.prod(self.image.sizes)
        lines = dims.product(self.image.positions[:-1])
        width = self.image.positions[-1]
        all_tiles = math.ceil(self.channels / tile.rows) * taps
        chunk = sums + self._sums_size
        for task in k.tasks(self.tasks):
            group, panel, block = (k.hold(at, (0, math.inf)) for at in unflatten(task, self._grid))
            column = group * self.filters + panel * tile.columns
            first = block * self.block
            columns = k.hold(block_length(self.filters, tile.columns, panel * tile.columns), (1, tile.columns))
            count = k.hold(block_length(all_tiles, self.block, first))
            step = k.hold(self._chunk_lines, (1, math.inf))
            for vector in k.loop(self._sums_size // k.lanes):
                (sums + vector * k.lanes).store(literal(k, 0, FLOAT32))
            for number in k.loop(dims.ceil_div(lines, step)):
                start = k.hold(number * step, (0, math.inf))
                length = k.hold(dims.minimum(step, lines - start), (1, math.inf))
                self._pack(k, start * width, length * width, column, columns, chunk)
                for place in k.loop(count):
                    own = sums + place * tile.rows * tile.columns
                    channel = column if self.is_depthwise else group * self.channels
                    self._accumulate(k, first + place, channel, columns, start, length, chunk, own)
            for place in k.loop(count):
                rows, tap = unflatten(first + place, (0, taps))
                for row in k.loop(block_length(self.channels, tile.rows, rows * tile.rows)):
                    writer = self.output.row(k, tap * self.channels + rows * tile.rows + row)
                    for offset, size in k.vectors(columns):
                        writer.write(
                            column + offset, size, (sums + ((place * tile.rows + row) * tile.columns + offset)).load()
                        )

    def _pack(self, k: Builder, first: Dim, count: Dim, column: Dim, columns: Dim, chunk: Pointer) -> None:
        for pixel in k.loop(count):
            source, destination = self.gradient.row(k, first + pixel) + column, chunk + pixel * self.tile.columns
            for vector in range(self.tile.vectors if columns != self.tile.columns else 0):
                (destination + vector * k.lanes).store(literal(k, 0, FLOAT32))
            for offset, size in k.vectors(columns):
                (destination + offset).store((source + offset).load(size))

    def _accumulate(
        self, k: Builder, number: Dim, channel: Dim, columns: Dim, start: Dim, lines: Dim, chunk: Pointer, own: Pointer
    ) -> None:
        image = self.image
        tile = self.tile
        axis = self.image.window[-1]
        width = self.image.positions[-1]
        rows, *tap = (k.hold(at, (0, math.inf)) for at in unflatten(number, (0, *image.sizes)))
        shifts = [at * each.dilation - each.before for at, each in zip(tap, image.window)]
        left = k.hold(dims.maximum(dims.ceil_div(-shifts[-1], axis.stride), 0) if axis.is_padded else 0)
        right = (
            dims.minimum(dims.ceil_div(image.extents[-1] - shifts[-1], axis.stride), width) if axis.is_padded else width
        )
        count = k.hold(dims.maximum(right - left, 0), (0, math.inf))
        step = axis.stride * image.strides[-2]
        # A tile that runs past the last channel repeats it.
        is_whole = self.channels % tile.rows == 0
        channels = [rows * tile.rows + row for row in range(tile.rows)]
        channels = channels if is_whole else [k.hold(dims.minimum(each, self.channels - 1)) for each in channels]
        totals = Accumulators(k, tile.rows, tile.vectors, own, row_stride=tile.columns)
        for line in k.loop(lines):
            sample, *place = unflatten(start + line, image.positions[:-1])
            outer = [at * each.stride + shift for at, each, shift in zip(place, image.window, shifts)]
            inside = [
                dims.at_least(at, 0) * dims.at_least(extent - 1, at) for at, extent in zip(outer, image.extents[1:])
            ]
            for _ in k.when(dims.product(flag for flag, each in zip(inside, image.window) if each.is_padded)):
                source = image.pixel(k, (sample, *outer, left * axis.stride + shifts[-1], channel))
                panel = chunk + (line * width + left) * tile.columns
                if self.is_depthwise:
                    totals.accumulate_lanes(source, step, columns, panel, count)
                else:
                    totals.accumulate(
                        [source + each * image.strides[-1] for each in channels], step, panel, count, None, 1
                    )
        totals.store(own, tile.columns)


@dataclass(frozen=True)
class PoolChoiceKernel(Kernel):
    image: Image
    channels: Dim
    output: Output

    @property
    def tasks(self) -> Dim:
        return dims.product(self.image.positions)

    @property
    def work(self) -> Dim:
        return self.tasks * (self.channels // 4 + 4) * math.prod(self.image.sizes)

    def emit(self, k: Builder) -> None:
        for position in k.tasks(self.tasks):
            writer = self.output.row(k, position)
            for channel, size in k.vectors(self.channels):
                best, choice = Variable(literal(k, -math.inf, FLOAT32)), Variable(literal(k, 0, INT32))
                for number, pixel in self.image.under(k, position):
                    value, old = (pixel + channel).load(size), best.value
                    wins = functions.call("not", value <= old).apply("and", old.apply("equal", old))
                    best.value = wins.choose(value, old)
                    choice.value = wins.choose(
                        splat(k, k.pure(f"trunc i64 {k.index(number)} to i32"), INT32), choice.value
                    )
                writer.write(channel, size, functions.cast(choice.value, self.output.result.dtype))


@dataclass(frozen=True)
class UnpoolKernel(Kernel):
    """`image` is the dense result. A task is one sample, since windows overlap."""

    image: Image
    channels: Dim
    gradient: Access
    choices: Access | None

    @property
    def tasks(self) -> Dim:
        return self.image.extents[0]

    @property
    def work(self) -> Dim:
        return dims.product(self.image.positions) * (self.channels // 4 + 4) * math.prod(self.image.sizes)

    def emit(self, k: Builder) -> None:
        each, elements = dims.product(self.image.positions[1:]), dims.product(self.image.extents[1:]) * self.channels
        for sample in k.tasks(self.tasks):
            for offset, size in k.vectors(elements):
                (operand(k, self.image.slot, FLOAT32) + (sample * elements + offset)).store(
                    literal(k, 0, FLOAT32), size
                )
            for position in k.loop((sample + 1) * each, sample * each):
                for number, pixel in self.image.under(k, position):
                    for channel, size in k.vectors(self.channels):
                        share = (self.gradient.row(k, position) + channel).load(size)
                        if self.choices is not None:
                            choice = functions.cast((self.choices.row(k, position) + channel).load(size), INT32)
                            tap = splat(k, k.pure(f"trunc i64 {k.index(number)} to i32"), INT32)
                            share = choice.apply("equal", tap).choose(share, share.like(0))
                        (pixel + channel).store((pixel + channel).load(size) + share, size)
