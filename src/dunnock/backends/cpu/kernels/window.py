"""Pooling and depthwise convolution: windows in which each channel keeps to itself."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from dunnock.backends.cpu.codegen import dot, functions
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer, embedded, operand
from dunnock.backends.cpu.codegen.vectors import Variable, Vec, literal
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.cpu.kernels.output import Output
from dunnock.backends.lowering.axes import unflatten
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.types import INT16, INT32, UINT8, DType
from dunnock.ops.primitives.reduction import identity_of
from dunnock.ops.window import Window, WindowAxis, tap_count

_LONGEST_UNROLLED = 11
_MOST_EDGE_PATTERNS = 4
_MOST_FIXED_POSITIONS = 4096
"""The edges of a longer line do not matter, and finding them would take time."""
_Inside: TypeAlias = frozenset[int] | Literal["checked", "clipped"]
"""The columns that a run of pixels reads, counted from its first. Or else it checks each of them against the border,
or is a lone pixel that clips its own window."""
_Lines: TypeAlias = Callable[[Sequence[Dim]], Pointer]
"""Gives the line of the input that lies under these taps."""


def taps_inside(k: Builder, axis: WindowAxis, origin: Dim, extent: Dim) -> tuple[Dim, Dim]:
    """The range of taps that fall on the input, for a window that starts at `origin`."""
    if not axis.is_padded:
        return 0, axis.size
    start = dims.maximum(dims.ceil_div(-origin, axis.dilation), 0)
    return k.hold(start), k.hold(dims.minimum(dims.ceil_div(extent - origin, axis.dilation), axis.size))


@dataclass(frozen=True)
class WindowKernel(Kernel):
    """A task is one line of the result along its last spatial axis. With weights, which are [tap][channel], it sums."""

    function: Literal["add", "maximum"]
    window: Window
    dtype: DType
    source_slot: int
    source_strides: Shape
    extents: Shape
    """The input's batch and spatial extents."""
    channels: Dim
    weights_slot: int | None
    bias_slot: int | None
    """What each channel's sum starts from."""
    zero_point: int | None
    """Set where bytes are convolved with int16 weights."""
    run: int
    """Neighbouring pixels that are computed together, and share their loads."""
    output: Output

    @property
    def _positions(self) -> Shape:
        return (self.extents[0], *(axis.positions(extent) for axis, extent in zip(self.window, self.extents[1:])))

    @property
    def tasks(self) -> Dim:
        return dims.product(self._positions[:-1])

    @property
    def work(self) -> Dim:
        taps = tap_count(self.window)
        return dims.product(self._positions) * (self.channels // 8 + 1) * (taps + self.output.cost)

    @property
    def title(self) -> str:
        return "pool" if self.weights_slot is None else "depthwise"

    def emit(self, k: Builder) -> None:
        for task in k.tasks(self.tasks):
            image, *place = unflatten(task, self._positions[:-1])
            origins = [k.hold(at * axis.stride - axis.before) for at, axis in zip(place, self.window)]
            ranges = [taps_inside(k, *each) for each in zip(self.window, origins, self.extents[1:])]
            offset = sum(at * stride for at, stride in zip((image, *origins), self.source_strides))
            corner = operand(k, self.source_slot, self.dtype) + offset

            def line_at(taps: Sequence[Dim], corner: Pointer = corner) -> Pointer:
                steps = zip(taps, self.window, self.source_strides[1:])
                return corner + sum(at * axis.dilation * stride for at, axis, stride in steps)

            self.emit_line(k, line_at, ranges, task * self._positions[-1])

    def emit_line(self, k: Builder, line_at: _Lines, ranges: Sequence[tuple[Dim, Dim]], first_row: Dim) -> None:
        """`ranges` are the taps that fall on the input, for each spatial axis but the last."""
        for first, count, inside in self._runs(k):
            writers = [self.output.row(k, first_row + first + pixel) for pixel in range(count)]
            for channel, size in k.vectors(self.channels, self._lanes(k)):
                results = self._compute(k, line_at, ranges, first, count, inside, channel, size)
                for pixel, (writer, result) in enumerate(zip(writers, results)):
                    for _ in k.when(
                        dims.at_least(self._positions[-1] - 1, first + pixel) if inside == "checked" else 1
                    ):
                        writer.write(channel, size, result)

    def _lanes(self, k: Builder) -> int:
        """On NEON, the channels of two registers of sums, or of one where they are bytes."""
        if not k.unit.is_neon:
            return k.lanes
        return min(2 * k.unit.lanes_of(self._sum_dtype), k.unit.lanes_of(UINT8))

    @property
    def _sum_dtype(self) -> DType:
        return self.dtype if self.zero_point is None else INT32

    def _columns(self, count: int) -> frozenset[int]:
        axis = self.window[-1]
        return frozenset(
            pixel * axis.stride + tap * axis.dilation for pixel in range(count) for tap in range(axis.size)
        )

    def _runs(self, k: Builder) -> Iterator[tuple[Dim, int, _Inside]]:
        """The first pixel and the length of each run of a line."""
        axis, width, positions = self.window[-1], self.extents[-1], self._positions[-1]
        if axis.size > _LONGEST_UNROLLED:
            yield from ((pixel, 1, "clipped") for pixel in k.loop(positions))
        elif (groups := self._fixed_runs()) is not None:
            for start, repeats, count, inside in groups:
                yield from ((start + number * count, count, inside) for number in k.loop(repeats))
        else:
            for number in k.loop(dims.ceil_div(positions, self.run)):
                origin = number * self.run * axis.stride - axis.before
                is_inner = dims.at_least(origin, 0) * dims.at_least(width - 1, origin + max(self._columns(self.run)))
                yield from ((number * self.run, self.run, self._columns(self.run)) for _ in k.when(is_inner))
                yield from ((number * self.run, self.run, "checked") for _ in k.when(1 - is_inner))

    def _fixed_runs(self) -> list[tuple[int, int, int, _Inside]] | None:
        """Where the width is known, each edge gets code of its own: start, repeats, length and columns of each kind."""
        axis, width, positions = self.window[-1], self.extents[-1], self._positions[-1]
        if not (isinstance(width, int) and isinstance(positions, int) and isinstance(axis.before, int)):
            return None
        if positions > _MOST_FIXED_POSITIONS:
            return None
        before = axis.before

        def pattern(first: int) -> tuple[int, _Inside]:
            count, origin = min(self.run, positions - first), first * axis.stride - before
            return count, frozenset(column for column in self._columns(count) if 0 <= origin + column < width)

        grouped = [(kind, list(starts)) for kind, starts in itertools.groupby(range(0, positions, self.run), pattern)]
        groups = [(starts[0], len(starts), *kind) for kind, starts in grouped]
        return groups if len(groups) <= _MOST_EDGE_PATTERNS else None

    def _compute(
        self,
        k: Builder,
        line_at: _Lines,
        ranges: Sequence[tuple[Dim, Dim]],
        first: Dim,
        count: int,
        inside: _Inside,
        channel: Dim,
        size: Dim,
    ) -> list[Vec]:
        """One vector of channels, for `count` neighbouring pixels from `first`.

        Their windows overlap, so each input column is loaded once and given to every pixel and tap that covers it.
        """
        axis = self.window[-1]
        step = self.source_strides[-1]
        origin = first * axis.stride - axis.before
        if self.bias_slot is None:
            initial = literal(k, identity_of(self.function, self._sum_dtype), self._sum_dtype)
        else:
            initial = (operand(k, self.bias_slot, self._sum_dtype) + channel).load(size)
        totals = [Variable(initial) for _ in range(count)]
        for outer in k.nest(ranges):
            source = line_at(outer) + (origin * step + channel)
            if inside == "clipped":
                start, stop = taps_inside(k, axis, origin, self.extents[-1])
                for tap in k.loop(stop, start):
                    value = self._load(source + tap * axis.dilation * step, size)
                    totals[0].value = self._combiner(k, (*outer, tap), channel, size)(totals[0].value, value)
                continue
            combiners = [self._combiner(k, (*outer, tap), channel, size) for tap in range(axis.size)]
            for column in sorted(self._columns(count) if inside == "checked" else inside):
                pointer = source + column * step
                if inside == "checked":
                    is_inside = dims.at_least(origin + column, 0) * dims.at_least(self.extents[-1] - 1, origin + column)
                    neutral = identity_of(self.function, self.dtype) if self.zero_point is None else self.zero_point
                    pointer = pointer.unless(1 - is_inside, embedded(k, np.full(k.lanes, neutral, self.dtype)))
                value = self._load(pointer, size)
                for tap, combine in enumerate(combiners):
                    pixel, misses = divmod(column - tap * axis.dilation, axis.stride)
                    if not misses and 0 <= pixel < count:
                        totals[pixel].value = combine(totals[pixel].value, value)
        return [total.value for total in totals]

    def _load(self, source: Pointer, size: Dim) -> Vec:
        value = source.load(size)
        return value if self.zero_point is None else dot.centered_bytes(value, self.zero_point)

    def _combiner(self, k: Builder, tap: Sequence[Dim], channel: Dim, size: Dim) -> Callable[[Vec, Vec], Vec]:
        if self.weights_slot is None:
            return lambda total, value: functions.call(self.function, total, value)
        number = sum(at * math.prod(axis.size for axis in self.window[index + 1 :]) for index, at in enumerate(tap))
        weights = operand(k, self.weights_slot, self.dtype if self.zero_point is None else INT16)
        weight = (weights + (number * self.channels + channel)).load(size)
        if self.zero_point is not None:
            return lambda total, value: total + dot.multiply_shorts(value, weight)
        return lambda total, value: value.multiply_add(weight, total)
