"""Resizing images, and trading space for batch or depth."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, Unpack

from dunnock.api.builder.call import Call
from dunnock.api.builder.core import Core
from dunnock.api.builder.tensor import Amounts, Integers, Operand, Result, ShapeLike, Tensor
from dunnock.api.builder.windows import Layout
from dunnock.ir.dims import Dim
from dunnock.ir.rules import with_extent
from dunnock.ir.values import Value
from dunnock.ops.functions import rearranging, resampling
from dunnock.ops.primitives.movement import move_axis, reshape


def _check_divides(call: Call, part: int, extent: Dim, role: str) -> None:
    if isinstance(extent, int) and extent % part:
        call.refuse(f"its {role}, {extent}, is not a multiple of {part}", spoils_shapes=True)


def _in_layout(call: Call, x: Operand, channels_first: bool, change: Callable[[Value], Value]) -> Tensor:
    layout = Layout(call, channels_first)
    return call.move(call.stored(x, rank=4), lambda v: layout.outward(change(layout.inward(v))))


class Spatial(Core):
    def resize(
        self,
        x: Operand,
        size: ShapeLike,
        /,
        *,
        method: Literal["linear", "nearest"] = "linear",
        align_corners: bool = False,
        half_pixel: bool = False,
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """To `size` on the spatial axes. Position i reads `i * old / new`, unless one of the two flags moves it.

        `align_corners` maps the ends onto each other, and `half_pixel` measures from the middle of each pixel.
        """
        with self._call("resize", result) as call:
            layout, is_linear = (
                Layout(call, channels_first),
                call.choice("method", method, ("nearest", "linear")) == "linear",
            )
            image = layout.inward(call.floating(x, min_rank=3) if is_linear else call.real(x, min_rank=3))
            aligns, offset = call.flag("align_corners", align_corners), 0.5 * call.flag("half_pixel", half_pixel)
            if aligns and offset:
                call.refuse("it has both align_corners and half_pixel, which exclude each other", "choose one")
            if 0 in image.shape[1:-1]:
                call.refuse(f"x has no pixels to read, being {image.type}")
            sizes = call.shape("size", size, 1, image.rank - 2)
            resized = resampling.resize(image, sizes, is_linear=is_linear, aligns_corners=aligns, offset=offset)
            return call.finish(layout.outward(resized))

    def depth_to_space(
        self,
        x: Operand,
        block: int,
        /,
        *,
        mode: Literal["DCR", "CRD"] = "DCR",
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """In "DCR" the channels count [row, column, channel], and in "CRD" [channel, row, column]."""
        with self._call("depth_to_space", result) as call:
            size, adjacent = call.integer("block", block, 1), call.choice("mode", mode, ("DCR", "CRD")) == "CRD"

            def spread(image: Value) -> Value:
                _check_divides(call, size * size, image.shape[-1], "number of channels")
                return rearranging.depth_to_space(image, size, adjacent=adjacent)

            return _in_layout(call, x, channels_first, spread)

    def space_to_depth(
        self, x: Operand, block: int, /, *, channels_first: bool = False, **result: Unpack[Result]
    ) -> Tensor:
        """The inverse of `depth_to_space`."""
        with self._call("space_to_depth", result) as call:
            size = call.integer("block", block, 1)

            def gathered(image: Value) -> Value:
                _check_divides(call, size, image.shape[1], "height")
                _check_divides(call, size, image.shape[2], "width")
                return rearranging.space_to_depth(image, size)

            return _in_layout(call, x, channels_first, gathered)

    def space_to_batch(
        self,
        x: Operand,
        block: Integers,
        /,
        *,
        padding: Amounts = 0,
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """The spatial axes are padded with zeros, and each place in a block becomes a batch of its own."""
        with self._call("space_to_batch", result) as call:
            layout = Layout(call, channels_first)
            image = layout.inward(call.real(x, min_rank=3))
            blocks, amounts = (
                call.integers("block", block, image.rank - 2, 1),
                call.amounts("padding", padding, image.rank - 2),
            )
            for size, extent, before, after in zip(blocks, image.shape[1:], *amounts):
                _check_divides(call, size, before + extent + after, "padded extent")
            return call.finish(layout.outward(rearranging.space_to_batch(image, blocks, *amounts)))

    def batch_to_space(
        self,
        x: Operand,
        block: Integers,
        /,
        *,
        crops: Amounts = 0,
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """The inverse of `space_to_batch`."""
        with self._call("batch_to_space", result) as call:
            layout, held = Layout(call, channels_first), call.stored(x, min_rank=3)
            rank = held.value.rank - 2
            blocks, amounts = call.integers("block", block, rank, 1), call.amounts("crops", crops, rank)
            _check_divides(call, math.prod(blocks), held.value.shape[0], "batch")
            return call.move(
                held, lambda v: layout.outward(rearranging.batch_to_space(layout.inward(v), blocks, *amounts))
            )

    def channel_shuffle(self, x: Operand, groups: int, /, *, axis: int = -1, **result: Unpack[Result]) -> Tensor:
        """Reads `axis` as [groups, rest], and transposes that."""
        with self._call("channel_shuffle", result) as call:
            held, count = call.stored(x, min_rank=1), call.integer("groups", groups, 1)
            shape, place = held.value.shape, call.axis(axis, held.value.rank)
            if not call.is_guessing:
                _check_divides(call, count, shape[place], "number of channels")
            grouped = reshape(held.value, with_extent(shape, place, count, shape[place] // count))
            return call.give(call.moved(held, reshape(move_axis(grouped, place, place + 1), shape)))[0]
