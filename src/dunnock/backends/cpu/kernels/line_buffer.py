"""Line-buffered fusion: convolutions and a window that go down an image together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer, memo, operand, scratch
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.cpu.kernels.parts import Part, spare_bytes
from dunnock.backends.cpu.kernels.window import WindowKernel, taps_inside
from dunnock.backends.lowering.axes import unflatten
from dunnock.backends.protocol import ALIGNMENT
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import INT64, UINT8


@dataclass(frozen=True)
class LineBufferKernel(Kernel):
    """A convolution, a window over its result, and a pointwise convolution of that. A task is one line of the result.

    The first, which may be absent like the last, fills a ring with as many lines as the window covers. Each place
    there is marked with its line, so that a thread which goes down the image computes every line once.
    """

    before: Part | None
    window: Part
    after: Part | None
    ring_line_bytes: Dim
    middle_line_bytes: Dim

    @property
    def _window(self) -> WindowKernel:
        assert isinstance(self.window.kernel, WindowKernel)
        return self.window.kernel

    @property
    def title(self) -> str:
        return f"line-buffered {self._window.title}"

    @property
    def _lines(self) -> Dim:
        return self._window.window[0].positions(self._window.extents[1])

    @property
    def _classes(self) -> int:
        """Under dilation, lines that lie so far apart share their inputs. They are taken one after another."""
        axis = self._window.window[0]
        return axis.dilation if axis.stride == 1 else 1

    @property
    def tasks(self) -> Dim:
        return self._window.extents[0] * dims.round_up(self._lines, self._classes)

    @property
    def work(self) -> Dim:
        images, height, _ = self._window.extents
        counts = ((self.before, height), (self.after, self._lines))
        return self._window.work + sum(images * count * part.kernel.work for part, count in counts if part)

    @property
    def _sizes(self) -> list[Dim]:
        """Of the marks, the ring and the middle line."""
        size = self._window.window[0].size
        sizes = (size * INT64.itemsize, size * self.ring_line_bytes, self.middle_line_bytes)
        return [dims.round_up(each, ALIGNMENT) for each in sizes]

    @property
    def scratch_bytes(self) -> Dim:
        return sum(self._sizes) + spare_bytes(self.before, self.after)

    def emit(self, k: Builder) -> None:
        """For each output line: fill the ring with the input lines that it lacks, slide the window, and run `after`."""
        window = self._window
        marks = scratch(k, INT64)
        ring, middle, spare = (scratch(k, UINT8) + sum(self._sizes[:count]) for count in (1, 2, 3))
        axis = window.window[0]
        (images, height, _) = window.extents
        for _ in k.when(_is_first_call(k)):
            for mark in range(axis.size):
                (marks + mark).set_scalar("-1")
        for task in k.tasks(self.tasks):
            image, first, number = unflatten(task, (images, self._classes, dims.ceil_div(self._lines, self._classes)))
            image = k.hold(image)
            line = k.hold(number * self._classes + first)
            for _ in k.when(dims.at_least(self._lines - 1, line) if self._classes > 1 else 1):
                origin = k.hold(line * axis.stride - axis.before)
                start, stop = taps_inside(k, axis, origin, height)

                def place_of(tap: Dim, origin: Dim = origin) -> Dim:
                    turn = k.hold(origin + tap * axis.dilation, (0, dims.LARGEST_SYMBOL)) // axis.dilation
                    return k.hold(turn - turn // axis.size * axis.size)

                def line_at(taps: Sequence[Dim], image: Dim = image, origin: Dim = origin) -> Pointer:
                    if self.before is not None:
                        return Pointer(k, (ring + place_of(taps[0]) * self.ring_line_bytes).name, window.dtype)
                    strides = window.source_strides
                    offset = image * strides[0] + (origin + taps[0] * axis.dilation) * strides[1]
                    return operand(k, window.source_slot, window.dtype) + offset

                if self.before is not None:
                    for tap in k.loop(stop, start):
                        wanted = origin + tap * axis.dilation
                        place = place_of(tap)
                        for _ in k.when(k.integer((marks + place).scalar()) - (image * height + wanted)):
                            (marks + place).set_scalar(k.index(image * height + wanted))
                            self.before.emit(k, (image, wanted), [ring + place * self.ring_line_bytes], spare)
                for _ in self.window.entered(k, (image, line), [ring, middle], spare):
                    window.emit_line(k, line_at, [(start, stop)], 0)
                if self.after is not None:
                    self.after.emit(k, (image, line), [ring, middle], spare)


def _is_first_call(k: Builder) -> Dim:
    """Of this thread in the step. Asking spends it."""
    is_fresh = k.integer(memo(k).scalar())
    memo(k).set_scalar("0")
    return is_fresh
