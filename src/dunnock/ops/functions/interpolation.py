"""Reading a channels-last tensor at points that lie between its elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dunnock.ir.dims import Dim
from dunnock.ir.types import INT64
from dunnock.ir.values import Elementwise, Value, apply, as_value, cast, clip, where
from dunnock.ops.functions.gathering import take_points
from dunnock.ops.functions.rearranging import mirrored
from dunnock.ops.primitives.movement import unsqueeze


@dataclass(frozen=True)
class Tap:
    """One reading along one axis, for every point. Where it does not count, it gives 0 whatever lies there."""

    position: Value
    weight: Value
    counts: Value | None = None


def cubic_weight(distance: Value, sharpness: float) -> Value:
    near = (distance * (sharpness + 2) - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return where(distance < 1, near, where(distance < 2, far, 0))


def nearest_taps(coordinate: Value) -> list[Tap]:
    is_number = apply("equal", coordinate, coordinate)
    return [Tap(cast(apply("rint", coordinate), INT64), where(is_number, as_value(1, coordinate.dtype), coordinate))]


def linear_taps(coordinate: Value) -> list[Tap]:
    below = apply("floor", coordinate)
    position, fraction = cast(below, INT64), coordinate - below
    return [Tap(position, 1 - fraction), Tap(position + 1, fraction)]


def cubic_taps(coordinate: Value) -> list[Tap]:
    below = apply("floor", coordinate)
    position, fraction = cast(below, INT64), coordinate - below
    # Unlike the weight itself, this sum keeps a NaN.
    return [Tap(position + n, cubic_weight(apply("abs", fraction - n), -0.75) + fraction * 0) for n in range(-1, 3)]


def near_axis(coordinate: Value, extent: Dim) -> Value:
    """Brought in from afar, infinity included, to where all its taps still lie outside the axis."""
    return clip(coordinate, -3, extent + 2)


def clamped(tap: Tap, extent: Dim) -> Tap:
    return Tap(clip(tap.position, 0, extent - 1), tap.weight, tap.counts)


def zero_outside(tap: Tap, extent: Dim) -> Tap:
    position = clip(tap.position, 0, extent - 1)
    return Tap(position, tap.weight, apply("equal", position, tap.position))


def reflected(tap: Tap, extent: Dim, *, repeats_edge: bool) -> Tap:
    return Tap(mirrored(tap.position, extent, repeats_edge=repeats_edge), tap.weight)


def weighted_readings(x: Value, image: Value, axes: Sequence[Sequence[Tap]]) -> Iterator[Value]:
    """One term for each choice of a tap on every spatial axis. `image` holds each point's place in the batch."""
    for taps in itertools.product(*axes):
        reading = take_points(x, [image, *(tap.position for tap in taps)])
        if conditions := [tap.counts for tap in taps if tap.counts is not None]:
            reading = where(unsqueeze(functools.reduce(Elementwise("and"), conditions), [-1]), reading, 0)
        yield reading * unsqueeze(cast(functools.reduce(Value.__mul__, (tap.weight for tap in taps)), x.dtype), [-1])


def interpolate(x: Value, image: Value, axes: Sequence[Sequence[Tap]]) -> Value:
    return functools.reduce(Value.__add__, weighted_readings(x, image, axes))
