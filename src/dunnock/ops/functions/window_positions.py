"""Which elements a sliding window covers, for operators that need their positions and not only their values."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.types import INT64
from dunnock.ir.values import Value, apply, as_value, clip, constant, where
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.gathering import checked, from_start
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import along, broadcast_to, reshape, transpose
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sources import Iota
from dunnock.ops.window import Window, tap_count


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


def peak_positions(x: Value, peaks: Value, window: Window, *, column_major: bool) -> Value:
    """Where in the whole of `x` each window first has its peak. Both have their channels first."""
    space, planes, points = x.shape[2:], dims.product(x.shape[:2]), dims.product(peaks.shape[2:])
    size = dims.product(space)
    positions = reshape(window_positions(window, space), (tap_count(window), points))
    seen = Take(1)(reshape(x, (planes, size)), positions)
    is_peak = apply("equal", seen, reshape(peaks, (planes, 1, points)))
    is_peak = apply("and", apply("or", is_peak, apply("not", apply("equal", seen, seen))), positions > -1)
    first = reshape(reduce("minimum", where(is_peak, positions, size), [1]), (planes, points))
    within = first
    if column_major:
        within = Take(0)(reshape(transpose(reshape(Iota(size)(), space[::-1]), range(len(space))[::-1]), [size]), first)
    return reshape(where(first < size, along(Iota(planes)(), 0, 2) * size + within, -1), peaks.shape)


def unpool(x: Value, indices: Value, shape: Sequence[Dim]) -> Value:
    """Zeros of `shape`, with each element of `x` at the flat position that `indices` gives it."""
    size = dims.product(shape)
    indices = checked(from_start(expect_shape(indices, x.shape, "indices"), size), size)
    return reshape(Scatter(None)(broadcast_to(as_value(0, x.dtype), [size]), indices, x), shape)
