"""Which elements a sliding window covers, for operators that need their positions and not only their values."""

from __future__ import annotations

from dunnock.ir.dims import Shape
from dunnock.ir.graph import Value
from dunnock.ir.types import INT64
from dunnock.ops.elementwise import apply, clip, where
from dunnock.ops.movement import along
from dunnock.ops.sources import Iota, constant
from dunnock.ops.window import Window


def window_coordinates(window: Window, space: Shape) -> list[Value]:
    """For each spatial axis, its coordinate over [*places in the window, *positions of the window], as a broadcast."""
    rank = len(window)
    return [
        along(Iota(axis.size)() * axis.dilation, index, 2 * rank)
        + along(Iota(axis.positions(extent))() * axis.stride - axis.before, rank + index, 2 * rank)
        for index, (axis, extent) in enumerate(zip(window, space))
    ]


def window_positions(window: Window, space: Shape) -> Value:
    """[*places in the window, *positions of the window]: the flat position in `space`, or -1 in the padding."""
    flat, is_inside = constant(0, INT64), constant(True)
    for coordinate, extent in zip(window_coordinates(window, space), space):
        is_inside = apply("and", is_inside, apply("equal", coordinate, clip(coordinate, 0, extent - 1)))
        flat = flat * extent + coordinate
    return where(is_inside, flat, -1)
