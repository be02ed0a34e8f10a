"""Resampling, one axis at a time. Positions and weights are nodes, which fold to constants where sizes are fixed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.converters.windows import channels_first, channels_last
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Expr
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid, normalize_axes
from dunnock.ir.types import FLOAT32, FLOAT64, kind_of
from dunnock.ir.values import Value, apply, as_value, cast, clip, extents, where
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.interpolation import cubic_weight
from dunnock.ops.functions.numerics import widened
from dunnock.ops.functions.resampling import blend, take_clamped
from dunnock.ops.primitives.movement import along, narrow
from dunnock.ops.primitives.sources import Iota

_WIDEST_RADIUS = 256
"""Each tap of the filter is a few nodes."""


@dataclass(frozen=True)
class _Stretch:
    """How one axis changes. `factor` is a float32, or an expression that gives one."""

    old: Dim
    new: Dim
    factor: Any
    region: tuple[Value, Value] | None = None
    """Where the result starts and ends, as shares of the axis."""

    @property
    def scale(self) -> Value:
        return extents((self.factor,), (), FLOAT32)


def _scaled(extent: int, factor: float) -> int:
    """In float32, as exporters assume: 10 times the float32 nearest 0.7 is then 7, not 6."""
    return int(np.float32(extent) * np.float32(factor))


def _ratio(new: int, old: int) -> float:
    return float(np.float32(new) / np.float32(old)) if old else 1.0


def _by_scale(old: Dim, factor: Any) -> _Stretch:
    if not isinstance(factor, Expr):
        if not 0 < factor <= dims.LARGEST_SYMBOL:
            raise invalid(f"its scales must be positive and finite, but one is {factor}")
        if factor.is_integer():
            return _Stretch(old, old * int(factor), factor)
        if isinstance(old, int):
            return _Stretch(old, _scaled(old, factor), factor)
    return _Stretch(old, dims.call(_scaled, old, factor, within=(0, math.inf)), factor)


def _by_size(old: Dim, new: Dim) -> _Stretch:
    if isinstance(old, int) and isinstance(new, int):
        return _Stretch(old, new, _ratio(new, old))
    return _Stretch(old, new, 1.0 if old == new else dims.call(_ratio, new, old))


def _in_proportion(node: Node, old: list[Dim], sizes: list[Dim], choose: Callable[..., float]) -> list[_Stretch]:
    lengths = list(map(node.pin, old))
    factor = choose(map(_ratio, map(node.pin, sizes), lengths))
    return [_Stretch(extent, int(np.float32(factor) * np.float32(n) + 0.5), factor) for extent, n in zip(old, lengths)]


def _cropped(node: Node, stretches: list[_Stretch]) -> list[_Stretch]:
    count, roi = len(stretches), node.floating(1)
    known, edges = node.constant_data(roi), cast(expect_shape(roi, [2 * count], "roi"), FLOAT32)
    return [
        stretch
        if stretch.factor == 1 and known is not None and known[place::count].tolist() == [0, 1]
        else replace(stretch, region=(narrow(edges, 0, place, 1), narrow(edges, 0, count + place, 1)))
        for place, stretch in enumerate(stretches)
    ]


def _stretches(node: Node, x: Value, *, crops: bool) -> dict[int, _Stretch]:
    """The axes that change."""

    def given(index: int, role: str, kinds: str) -> list[Any]:
        value = node.optional(index)
        return [] if value is None or value.type.size == 0 else node.known(index, role, kinds)

    if node.opset < 11:
        scales, sizes = list(node.numbers("scales")) if node.opset < 9 else given(1, "scales", "f"), []
    else:
        node.optional(1)  # The region of interest concerns only tf_crop_and_resize.
        scales, sizes = given(2, "scales", "f"), given(3, "sizes", "i")
    policy = node.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
    axes = normalize_axes(node.integers("axes", ()) or tuple(range(x.rank)), x.rank)
    if (scales and sizes) or len(scales or sizes) != len(axes):
        raise invalid(f"it needs either {len(axes)} scales or {len(axes)} sizes, but has {scales} and {sizes}")
    old = [x.shape[axis] for axis in axes]
    if sizes and policy != "stretch":
        stretches = _in_proportion(node, old, sizes, min if policy == "not_larger" else max)
    elif sizes and node.flag("antialias"):  # The filter's width follows the factor.
        stretches = [
            _by_size(*map(node.pin, pair)) if pair[0] != pair[1] else _by_size(*pair) for pair in zip(old, sizes)
        ]
    else:
        stretches = list(map(_by_scale, old, scales) if scales else map(_by_size, old, sizes))
    stretches = _cropped(node, stretches) if crops else stretches
    return {axis: stretch for axis, stretch in zip(axes, stretches) if stretch.factor != 1 or stretch.region}


def _source_positions(stretch: _Stretch, transformation: str) -> Value:
    """Where each element of the result lies on the input's axis."""
    targets, scale = cast(Iota(stretch.new)(), FLOAT32), stretch.scale
    old, new = as_value(stretch.old, FLOAT32), as_value(stretch.new, FLOAT32)
    if stretch.region:
        start, end = stretch.region
        spread = start * (old - 1) + targets * (end - start) * (old - 1) / apply("maximum", new - 1, 1)
        return where(new > 1, spread, (start + end) * 0.5 * (old - 1))
    centered = (targets + 0.5) / scale - 0.5
    match transformation:
        case "half_pixel":
            return centered
        case "pytorch_half_pixel":
            return where(new > 1, centered, 0)
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (scale * old)) + (targets + 0.5) / scale - 0.5
        case "align_corners":
            return targets * (old - 1) / apply("maximum", new - 1, 1)
        case "tf_half_pixel_for_nn":
            return (targets + 0.5) / scale
    return targets / scale


_TRANSFORMATIONS = (
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: apply("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: apply("floor", x + 0.5),
    "floor": lambda x: apply("floor", x),
    "ceil": lambda x: apply("ceil", x),
}


class _Resampler:
    def __init__(self, node: Node) -> None:
        self.beyond = node.number("extrapolation_value", 0)
        self.is_legacy = node.opset < 11
        self.mode = node.choice("mode", ("nearest", "linear", "cubic"))
        transformations = ("asymmetric",) if self.is_legacy else _TRANSFORMATIONS
        self.transformation = node.choice("coordinate_transformation_mode", transformations)
        self.rounding = _ROUNDINGS[node.choice("nearest_mode", _ROUNDINGS)]
        self.sharpness = node.number("cubic_coeff_a", -0.75)
        self.excludes_outside = node.flag("exclude_outside")
        self.antialiases = node.flag("antialias")

    def __call__(self, x: Value, stretches: dict[int, _Stretch]) -> Value:
        dtype, rounds = x.dtype, self.mode != "nearest" and x.dtype.kind in "iu"
        if self.mode != "nearest":
            x = cast(x, FLOAT32 if dtype.itemsize < FLOAT32.itemsize else FLOAT64) if rounds else widened(x)
        positions = {axis: _source_positions(stretch, self.transformation) for axis, stretch in stretches.items()}
        for axis in sorted(stretches, reverse=True):
            x = self._resample(x, axis, stretches[axis], positions[axis])
        for axis, stretch in stretches.items():
            if stretch.region:
                is_inside = apply("equal", positions[axis], clip(positions[axis], 0, stretch.old - 1))
                x = where(along(is_inside, axis, x.rank), x, self.beyond)
        return cast(apply("rint", x) if rounds else x, dtype)

    def _resample(self, x: Value, axis: int, stretch: _Stretch, positions: Value) -> Value:
        if self.mode != "nearest":
            return self._interpolate(x, axis, stretch, positions)
        if self.is_legacy:
            return take_clamped(x, axis, where(stretch.scale < 1, apply("ceil", positions), apply("floor", positions)))
        return take_clamped(x, axis, self.rounding(positions))

    def _interpolate(self, x: Value, axis: int, stretch: _Stretch, positions: Value) -> Value:
        if kind_of(x.dtype) != "f":
            raise unsupported(f"{self.mode} interpolation of {x.dtype}", "cast to float32 before resizing")
        if self.antialiases and isinstance(stretch.factor, Expr):
            raise unsupported("antialiasing by a factor that follows the input shapes", "export with fixed shapes")
        shrink = min(stretch.factor, 1) if self.antialiases and stretch.new != 0 else 1
        radius = math.ceil((1 if self.mode == "linear" else 2) / shrink)
        if radius > _WIDEST_RADIUS:
            raise unsupported(f"antialiasing by a factor as small as {shrink:.3g}", "shrink in several steps")
        below = apply("floor", positions)
        taps = [below + offset for offset in range(1 - radius, radius + 1)]
        weights = [self._weight(apply("abs", tap - positions) * shrink) for tap in taps]
        if self.excludes_outside:
            inside = [apply("equal", tap, clip(tap, 0, stretch.old - 1)) for tap in taps]
            weights = [where(counts, weight, 0) for counts, weight in zip(inside, weights)]
        if self.excludes_outside or shrink < 1:
            total = functools.reduce(Value.__add__, weights)
            weights = [weight / total for weight in weights]
        return blend(x, axis, taps, weights)

    def _weight(self, distance: Value) -> Value:
        return apply("maximum", 1 - distance, 0) if self.mode == "linear" else cubic_weight(distance, self.sharpness)


@converts("Resize", "Upsample")
def _resize(node: Node) -> Value:
    x, resample = node.input(), _Resampler(node)
    stretches = _stretches(node, x, crops=resample.transformation == "tf_crop_and_resize")
    # An image is resampled with its channels last, where the convolutions around it have them.
    if stretches and min(stretches) >= 2:
        return channels_first(resample(channels_last(x), {axis - 1: stretch for axis, stretch in stretches.items()}))
    return resample(x, stretches) if stretches else x
