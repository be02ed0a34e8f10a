"""3x3 convolution by Winograd's minimal filtering: a tile of 4x4 outputs takes 36 multiplications, not 144."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dunnock.backends.cpu.codegen import functions
from dunnock.backends.cpu.codegen.builder import Builder, block_length
from dunnock.backends.cpu.codegen.memory import Pointer, embedded, memo, on_stack, operand, scratch
from dunnock.backends.cpu.codegen.vectors import Variable, Vec, literal
from dunnock.backends.cpu.gemm.accumulators import UNROLL, Prefetch
from dunnock.backends.cpu.gemm.micro_kernel import MicroKernel, Tile
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.cpu.kernels.outliers import TAPS, OutlierGuard
from dunnock.backends.cpu.kernels.output import Output
from dunnock.backends.cpu.kernels.winograd_transforms import Transforms, transforms_for
from dunnock.backends.lowering.axes import unflatten
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.types import FLOAT32, INT32, INT64, UINT8, DType

_Pixels: TypeAlias = Callable[[Dim, Dim], Pointer]
"""Gives the channels at a row and a column of an image tile's input."""
_SKEW = 16
"""Elements between planes of scratch, so that the same place in each does not fall in one set of the cache."""


# The way back from float32 points to taps: each tap is the sum of two points, with these factors.
_INVERSE_POINTS = np.array([[0, 0], [1, 2], [-1, -1]])
_INVERSE_FACTORS = {2: np.array([[1, 0], [1, -1], [1, 0]]), 4: np.array([[4, 0], [-3, 3], [1, 0]])}


@dataclass(frozen=True)
class _Place:
    """An image tile's first output, and how many of its rows and columns lie within the result."""

    image: Dim
    top: Dim
    left: Dim
    rows: Dim
    columns: Dim


@dataclass(frozen=True)
class WinogradKernel(Kernel):
    """A task is one panel of filters by `block` image tiles. Weights are [panel][point][channel][column].

    The transformed inputs and products stay in the thread's scratch, and so in its cache. An image tile that holds an
    outlier, a NaN or an infinity is convolved directly, and those results take the place of its products.
    Everything stored has the micro-kernel's type, while the transforms compute in float32.
    """

    side: int
    micro: MicroKernel
    tile: Tile
    block: int
    source_slot: int
    source_strides: Shape
    extents: Shape
    """The input's batch, height and width."""
    before: Shape
    positions: Shape
    channels: int
    filters: int
    weights_slot: int
    peaks_slot: int
    """For the `OutlierGuard`."""
    taps_slot: int | None
    """The weights as [panel][tap][channel][column]. Without them, a direct tile works them out from the points."""
    prefetches: bool
    output: Output

    @property
    def title(self) -> str:
        return self.micro.title.replace("gemm", "winograd")

    @property
    def _dtype(self) -> DType:
        return self.micro.sums

    @property
    def _transforms(self) -> Transforms:
        return transforms_for(self.side, self._dtype)

    @property
    def _grid(self) -> Shape:
        return (self.extents[0], *(dims.ceil_div(extent, self.side) for extent in self.positions))

    @property
    def _span(self) -> int:
        return self.side + 2

    @property
    def _panels(self) -> int:
        return -(-self.filters // self.tile.columns)

    @property
    def _row_size(self) -> int:
        return -(-self.channels // self.tile.lanes) * self.tile.lanes

    @property
    def _plane_size(self) -> int:
        """Of the transformed inputs at one point."""
        return self.block * self._row_size + _SKEW

    @property
    def _products_size(self) -> int:
        """Of one image tile."""
        return self._span**2 * self.tile.columns + _SKEW

    @property
    def _panel_size(self) -> int:
        """Of one panel's weights at one point or tap."""
        return self.channels * self.tile.columns

    @property
    def _scratch_sizes(self) -> tuple[int, ...]:
        """The bytes of the transformed inputs, the products, one tap's weights, the guard's gains, and its verdicts."""
        counts = self._span**2 * self._plane_size, self.block * self._products_size, self._panel_size
        guard = self._row_size * INT32.itemsize, self.block * INT64.itemsize
        return *(count * self._dtype.itemsize for count in counts), *guard

    @property
    def tasks(self) -> Dim:
        return dims.ceil_div(dims.product(self._grid), self.block) * self._panels

    @property
    def work(self) -> Dim:
        return self.tasks * self.block * self._span**2 * self.channels * self.tile.vectors

    @property
    def scratch_bytes(self) -> Dim:
        return sum(self._scratch_sizes)

    def emit(self, k: Builder) -> None:
        starts = itertools.accumulate(self._scratch_sizes[:-1], initial=0)
        dtypes = *[self._dtype] * 3, INT32, INT64
        inputs, products, spare, gains, verdicts = ((scratch(k, UINT8) + at).of(x) for at, x in zip(starts, dtypes))
        guard = OutlierGuard(k, self.channels, operand(k, self.peaks_slot, FLOAT32), gains, self._dtype)
        total = dims.product(self._grid)
        for task in k.tasks(self.tasks):
            block = task // self._panels
            panel, first = k.hold(task - block * self._panels), k.hold(block * self.block)
            count = k.hold(block_length(total, self.block, first), (1, self.block))
            for _ in k.when(k.integer(memo(k).scalar()) - block):
                memo(k).set_scalar(k.index(block))
                for number in k.loop(count):
                    place = self._place(k, first + number)
                    pixel = self._pixels(k, place)
                    (verdicts + number).set_scalar(k.index(guard.spoils(self.side, pixel, place.rows, place.columns)))
                    self._transform_input(k, pixel, inputs + number * self._row_size)
            self._multiply(k, inputs, panel, count, products)
            for number in k.loop(count):
                place = self._place(k, first + number)
                own = products + number * self._products_size
                is_direct = k.integer((verdicts + number).scalar(), (0, 1))
                for _ in k.when(is_direct):
                    self._convolve_directly(k, place, panel, spare, own)
                self._transform_output(k, own, is_direct, place, panel)

    def _place(self, k: Builder, number: Dim) -> _Place:
        image, *cell = map(k.hold, unflatten(number, self._grid))
        top, left = (at * self.side for at in cell)
        rows, columns = (block_length(extent, self.side, at) for extent, at in zip(self.positions, (top, left)))
        return _Place(image, top, left, rows, columns)

    def _pixels(self, k: Builder, place: _Place) -> _Pixels:
        top, left = (k.hold(at - before) for at, before in zip((place.top, place.left), self.before))
        corner = operand(k, self.source_slot, self._dtype) + sum(
            at * stride for at, stride in zip((place.image, top, left), self.source_strides)
        )

        padding = embedded(k, np.zeros(self.channels, self._dtype))

        def pixel(y: Dim, x: Dim) -> Pointer:
            inside = dims.product(
                dims.at_least(at, 0) * dims.at_least(extent - 1, at)
                for at, extent in zip((top + y, left + x), self.extents[1:])
            )
            start = corner + (y * self.source_strides[1] + x * self.source_strides[2])
            return start.unless(1 - inside, padding)

        return pixel

    def _transform_input(self, k: Builder, pixel: _Pixels, destination: Pointer) -> None:
        span, transform = range(self._span), self._transforms.input
        pixels = [[pixel(y, x) for y in span] for x in span]
        for channel, count in k.vectors(self.channels):
            columns = [transform([_float32(start + channel, count) for start in column]) for column in pixels]
            for y, row in enumerate(zip(*columns)):
                for x, value in enumerate(transform(row)):
                    place = destination + (channel + (y * self._span + x) * self._plane_size)
                    place.store(functions.cast(value, self._dtype))

    def _multiply(self, k: Builder, inputs: Pointer, panel: Dim, count: Dim, products: Pointer) -> None:
        """Rows past `count` may be multiplied too: they hold stale numbers, and nothing reads their results."""
        points, size, height = self._span**2, self._panel_size, self.tile.rows
        weights = operand(k, self.weights_slot, self._dtype) + panel * points * size
        whole, rest = divmod(self.block, height)
        tiles = k.hold(dims.ceil_div(count, height))
        for point in k.loop(points):
            steps = tiles * max(self.channels // self.micro.unroll(k.unit), 1)
            following = weights + (point + 1) * size
            prefetch = Prefetch(following, size * self._dtype.itemsize, steps) if self.prefetches else None

            def multiply(first: Dim, rows: int, point: Dim = point, prefetch: Prefetch | None = prefetch) -> None:
                starts = [inputs + (point * self._plane_size + (first + row) * self._row_size) for row in range(rows)]
                accumulators = self.micro.resumed(k, rows, self.tile.vectors, None)
                accumulators.accumulate(starts, 1, weights + point * size, self.channels, prefetch, UNROLL)
                accumulators.store(
                    products + (first * self._products_size + point * self.tile.columns), self._products_size
                )

            for tile in k.loop(dims.minimum(tiles, whole)):
                multiply(tile * height, height)
            for _ in k.when(dims.at_least(tiles, whole + 1) if rest else 0):
                multiply(whole * height, rest)

    def _convolve_directly(self, k: Builder, place: _Place, panel: Dim, spare: Pointer, results: Pointer) -> None:
        """Leaves `results` as [row][x][column]."""
        pixel, line = self._pixels(k, place), self.side * self.tile.columns
        for start in k.loop(self.side * line // k.lanes):
            (results + start * k.lanes).store(literal(k, 0, self._dtype))
        for y, x in k.nest([(0, 3), (0, 3)]):
            weights = self._tap(k, panel, 3 * y + x, spare)
            for row in k.loop(place.rows):
                sums = results + row * line
                accumulators = self.micro.resumed(k, self.side, self.tile.vectors, sums, self.tile.columns)
                accumulators.accumulate(
                    [pixel(row + y, at + x) for at in range(self.side)], 1, weights, self.channels, None, 1
                )
                accumulators.store(sums, self.tile.columns)

    def _tap(self, k: Builder, panel: Dim, tap: Dim, spare: Pointer) -> Pointer:
        """One tap's weights, as [channel][column]. They may be put in `spare`."""
        size = self._panel_size
        if self.taps_slot is not None:
            return operand(k, self.taps_slot, self._dtype) + (panel * TAPS + tap) * size
        along, factors = _INVERSE_POINTS % self._span, _INVERSE_FACTORS[self.side]
        point_table = np.kron(along * self._span, np.ones_like(along)) + np.tile(along, along.shape)
        points = embedded(k, point_table.astype(INT64)) + 4 * tap
        shares = embedded(k, np.kron(factors, factors).astype(FLOAT32)) + 4 * tap
        weights = operand(k, self.weights_slot, FLOAT32) + panel * self._span**2 * size
        terms = [(weights + k.integer((points + n).scalar()) * size, (shares + n).load(stride=0)) for n in range(4)]
        for start, _ in k.vectors(size):
            total = literal(k, 0, FLOAT32)
            for point, share in terms:
                total = (point + start).load().multiply_add(share, total)
            (spare + start).store(total)
        return spare

    def _transform_output(self, k: Builder, products: Pointer, is_direct: Dim, place: _Place, panel: Dim) -> None:
        height, width = self.positions
        span, transform = range(self._span), self._transforms.output
        halfway = on_stack(k, self.side * self._span * k.lanes)
        first = panel * self.tile.columns
        for column, count in k.vectors(k.hold(block_length(self.filters, self.tile.columns, first))):
            for x in span:
                loaded = [_float32(products + (column + (y * self._span + x) * self.tile.columns)) for y in span]
                for y, value in enumerate(transform(loaded)):
                    (halfway + (y * self._span + x) * k.lanes).store(value)
            for row in k.loop(place.rows):
                start = k.hold((place.image * height + place.top + row) * width + place.left, (0, math.inf))
                loaded = [(halfway + (row * self._span + x) * k.lanes).load() for x in span]
                results = [Variable(value) for value in transform(loaded)]
                for _ in k.when(is_direct):
                    for x, result in enumerate(results):
                        result.value = _float32(products + (column + (row * self.side + x) * self.tile.columns))
                for x, result in enumerate(results):
                    for _ in k.when(dims.at_least(place.columns, x + 1) if x else 1):
                        value = functions.cast(result.value, self._dtype)
                        self.output.row(k, start + x).write(first + column, count, value)


def _float32(start: Pointer, count: Dim | None = None) -> Vec:
    return functions.cast(start.load(count), FLOAT32)
