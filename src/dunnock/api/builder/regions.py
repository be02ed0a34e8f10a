"""Reading boxes out of images. `images` holds each box's place in the batch."""

from __future__ import annotations

from typing import Literal, Unpack

from dunnock.api.builder.call import Call
from dunnock.api.builder.core import Core
from dunnock.api.builder.tensor import Integers, Operand, Result, Tensor
from dunnock.api.builder.windows import Layout
from dunnock.ir.values import Value, apply, cast, clip, where
from dunnock.ops.functions.gathering import checked, from_start
from dunnock.ops.functions.interpolation import Tap, clamped, interpolate, linear_taps, nearest_taps
from dunnock.ops.functions.numerics import round_half_away
from dunnock.ops.functions.regions import Regions
from dunnock.ops.primitives.movement import along, narrow, unsqueeze
from dunnock.ops.primitives.sources import Iota


def _regions(
    call: Call, layout: Layout, x: Operand, boxes: Operand, images: Operand, size: Integers, scale: float
) -> Regions:
    value = layout.inward(call.floating(x, rank=4))
    corners = call.parameter(boxes, "boxes", value, rank=2)
    corners = call.shaped(corners, (corners.shape[0], 4), "boxes")
    numbers = call.shaped(call.indices(images, "images"), corners.shape[:1], "images")
    bins = call.integers("size", size, 2, 1)
    return Regions(value, corners, numbers, bins, call.number("scale", scale, 0), lambda _, extent: extent)


def _crop_axis(regions: Regions, axis: int, is_linear: bool) -> tuple[list[Tap], Value]:
    last, count = regions.x.shape[1 + axis] - 1, regions.bins[axis]
    start, end = (along(narrow(regions.boxes, 1, axis + column, 1), 0, 3) * last for column in (0, 2))
    steps = along(cast(Iota(count)(), start.dtype), 1 + axis, 3)
    places = start + steps * ((end - start) / (count - 1)) if count > 1 else (start + end) / 2 + steps
    inside = clip(places, 0, last)
    taps = linear_taps(inside) if is_linear else nearest_taps(round_half_away(inside))
    return [clamped(tap, last + 1) for tap in taps], apply("equal", places, inside)


class RegionsOfInterest(Core):
    def roi_align(
        self,
        x: Operand,
        boxes: Operand,
        images: Operand,
        size: Integers,
        /,
        *,
        scale: float = 1.0,
        samples: int = 2,
        half_pixel: bool = False,
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """The mean of `samples` by `samples` readings in each bin. A box times `scale` is x1, y1, x2, y2."""
        with self._call("roi_align", result) as call:
            regions = _regions(call, layout := Layout(call, channels_first), x, boxes, images, size, scale)
            count, is_centered = call.integer("samples", samples, 1), call.flag("half_pixel", half_pixel)
            return call.finish(layout.outward(regions.aligned(count, is_centered=is_centered, is_average=True)))

    def roi_pool(
        self,
        x: Operand,
        boxes: Operand,
        images: Operand,
        size: Integers,
        /,
        *,
        scale: float = 1.0,
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """The largest pixel in each bin. Boxes are as for `roi_align`."""
        with self._call("roi_pool", result) as call:
            regions = _regions(call, layout := Layout(call, channels_first), x, boxes, images, size, scale)
            return call.finish(layout.outward(regions.pooled()))

    def crop_and_resize(
        self,
        x: Operand,
        boxes: Operand,
        images: Operand,
        size: Integers,
        /,
        *,
        method: Literal["linear", "nearest"] = "linear",
        outside: float = 0.0,
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """A box is top, left, bottom and right, from 0 at the first pixel to 1 at the last."""
        with self._call("crop_and_resize", result) as call:
            regions = _regions(call, layout := Layout(call, channels_first), x, boxes, images, size, 1)
            is_linear, batch = call.choice("method", method, ("linear", "nearest")) == "linear", regions.x.shape[0]
            taps, inside = zip(*(_crop_axis(regions, axis, is_linear) for axis in (0, 1)))
            read = interpolate(regions.x, along(checked(from_start(regions.images, batch), batch), 0, 3), taps)
            filled = where(unsqueeze(apply("and", *inside), [-1]), read, call.number("outside", outside))
            return call.finish(layout.outward(filled))
