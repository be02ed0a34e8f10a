"""The geometry of a window that slides over the spatial axes of a channels-last tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.limits import LONGEST_WINDOW, beyond
from dunnock.ir.rules import Checker, invalid, mismatch
from dunnock.ir.types import Array, TensorType
from dunnock.ops.primitives.movement import Pad


@dataclass(frozen=True)
class WindowAxis:
    size: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return self.before != 0 or self.after != 0

    def positions(self, extent: Dim) -> Dim:
        return (extent + self.before + self.after - self.span) // self.stride + 1

    def unpadded(self) -> WindowAxis:
        return replace(self, before=0, after=0)


Window = tuple[WindowAxis, ...]


def with_padding(axis: WindowAxis, total: Dim, *, odd_at_end: bool = True) -> WindowAxis:
    """Half of `total` on each side."""
    total = dims.maximum(total, 0)
    before = total // 2 if odd_at_end else total - total // 2
    return replace(axis, before=before, after=total - before)


def padded_same(axis: WindowAxis, extent: Dim, *, odd_at_end: bool = True) -> WindowAxis:
    """Padded so that it has a position for every stride of the input."""
    total = (dims.ceil_div(extent, axis.stride) - 1) * axis.stride + axis.span - extent
    return with_padding(axis, total, odd_at_end=odd_at_end)


def slide(check: Checker, window: Window, x: TensorType) -> Shape:
    """The batch and spatial extents of the result."""
    if x.rank != len(window) + 2 or not window:
        raise invalid(f"a window over {len(window)} axes needs an input of rank {len(window) + 2}, not {x.rank}")
    lengths = [number for axis in window for number in (axis.span, axis.stride, axis.dilation, axis.before, axis.after)]
    longest = max(tap_count(window), *(number for number in lengths if isinstance(number, int)))
    if longest > LONGEST_WINDOW:
        raise beyond(f"its window has a size, stride, dilation or padding of {longest:,}, more", LONGEST_WINDOW)
    for axis, extent in zip(window, x.shape[1:]):
        if min(axis.size, axis.stride, axis.dilation) < 1:
            raise invalid("its kernel sizes, strides and dilations must all be at least 1")
        if check.fails(dims.at_least(dims.minimum(axis.before, axis.after), 0)):
            raise invalid(f"its padding must not be negative, but is {axis.before} and {axis.after}")
        if check.fails(dims.at_least(extent + axis.before + axis.after, axis.span)):
            padded = extent + axis.before + axis.after
            raise mismatch(f"its window spans {axis.span} positions, but its input has only {padded}, with padding")
    return (x.shape[0], *(axis.positions(extent) for axis, extent in zip(window, x.shape[1:])))


def border(window: Window) -> Pad:
    return Pad((0, *(axis.before for axis in window), 0), (0, *(axis.after for axis in window), 0))


def tap_ranges(window: Window, padded: Sequence[int]) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each place in the window, with the part of the padded input that lies under it at every position."""
    for tap in itertools.product(*(range(axis.size) for axis in window)):
        ranges = [
            slice(place * axis.dilation, extent - axis.span + 1 + place * axis.dilation, axis.stride)
            for place, axis, extent in zip(tap, window, padded[1:])
        ]
        yield tap, (slice(None), *ranges)


def taps(window: Window, x: Array, fill: Any) -> Iterator[tuple[tuple[int, ...], Array]]:
    padded = border(window).evaluate(x, np.asarray(fill, x.dtype))
    return ((tap, padded[ranges]) for tap, ranges in tap_ranges(window, padded.shape))


def rounded_up(axis: WindowAxis, extent: Dim) -> WindowAxis:
    """Pad for one last, partial window, unless it would start beyond the input."""
    after = dims.minimum(axis.after + axis.stride - 1, axis.span - 1)
    longer = replace(axis, after=dims.maximum(axis.after, after))
    return axis if longer.positions(extent) == axis.positions(extent) else longer


def tap_count(window: Window) -> int:
    return math.prod(axis.size for axis in window)
