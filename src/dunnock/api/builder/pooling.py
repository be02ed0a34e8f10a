"""Pooling over any number of spatial axes. Padding is never read as a value."""

from __future__ import annotations

from typing import Unpack

from dunnock.api.builder.call import Call
from dunnock.api.builder.core import Core
from dunnock.api.builder.tensor import Integers, Operand, Result, ShapeLike, Tensor
from dunnock.api.builder.windows import Layout, Padding, window_of
from dunnock.ir import dims
from dunnock.ir.rules import NUMERIC
from dunnock.ir.values import Value, apply
from dunnock.ops.functions.window_positions import peak_positions, unpool
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import move_axis, reshape
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.sources import Iota
from dunnock.ops.window import Window, rounded_up


def _windows(
    call: Call, x: Value, size: object, strides: object, padding: object, dilations: object, ceil_mode: object
) -> tuple[Window, Window]:
    """The window as the caller pads it, and as `ceil_mode` extends it."""
    space = x.shape[1:-1]
    sizes = call.integers("size", size, len(space), 1)
    stated = window_of(call, sizes, space, sizes if strides is None else strides, padding, dilations)
    if not call.is_guessing and any(dims.at_least(dims.maximum(a.before, a.after), a.span) == 1 for a in stated):
        call.refuse(f"its padding {padding!r} must be smaller than its window, or some windows would hold nothing")
    return stated, tuple(map(rounded_up, stated, space)) if call.flag("ceil_mode", ceil_mode) else stated


def _average(call: Call, x: Value, windows: tuple[Window, Window], count_padding: object) -> Value:
    stated, window = windows
    counts = call.flag("count_padding", count_padding)
    return AveragePool(window, tuple((axis.before, axis.after) if counts else (0, 0) for axis in stated))(x)


class Pooling(Core):
    def max_pool(
        self,
        x: Operand,
        size: Integers,
        /,
        *,
        strides: Integers | None = None,
        padding: Padding = "valid",
        dilations: Integers = 1,
        ceil_mode: bool = False,
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """`strides` defaults to `size`. `ceil_mode` adds a last, partial window if it starts inside the input."""
        with self._call("max_pool", result) as call:
            layout = Layout(call, channels_first)
            image = layout.inward(call.real(x, "x", NUMERIC, min_rank=3))
            _, window = _windows(call, image, size, strides, padding, dilations, ceil_mode)
            return call.finish(layout.outward(Pool("maximum", window)(image)))

    def average_pool(
        self,
        x: Operand,
        size: Integers,
        /,
        *,
        strides: Integers | None = None,
        padding: Padding = "valid",
        dilations: Integers = 1,
        ceil_mode: bool = False,
        count_padding: bool = False,
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """As `max_pool`. With `count_padding`, the padding counts in the divisor."""
        with self._call("average_pool", result) as call:
            layout = Layout(call, channels_first)
            image = layout.inward(call.floating(x, min_rank=3))
            windows = _windows(call, image, size, strides, padding, dilations, ceil_mode)
            return call.finish(layout.outward(_average(call, image, windows, count_padding)))

    def l2_pool(
        self,
        x: Operand,
        size: Integers,
        /,
        *,
        strides: Integers | None = None,
        padding: Padding = "valid",
        dilations: Integers = 1,
        ceil_mode: bool = False,
        count_padding: bool = False,
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """The root of the `average_pool` of the squares."""
        with self._call("l2_pool", result) as call:
            layout = Layout(call, channels_first)
            image = layout.inward(call.floating(x, min_rank=3))
            windows = _windows(call, image, size, strides, padding, dilations, ceil_mode)
            return call.finish(layout.outward(apply("sqrt", _average(call, image * image, windows, count_padding))))

    def max_pool_indices(
        self,
        x: Operand,
        size: Integers,
        /,
        *,
        strides: Integers | None = None,
        padding: Padding = "valid",
        dilations: Integers = 1,
        ceil_mode: bool = False,
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """Where each window of `max_pool` first has its largest element, as a position in the flattened `x`."""
        with self._call("max_pool_indices", result) as call:
            layout = Layout(call, channels_first)
            image = layout.inward(call.real(x, "x", NUMERIC, min_rank=3))
            _, window = _windows(call, image, size, strides, padding, dilations, ceil_mode)
            planes, peaks = (move_axis(value, -1, 1) for value in (image, Pool("maximum", window)(image)))
            found = peak_positions(planes, peaks, window, column_major=False)
            if not layout.is_first:
                places = move_axis(reshape(Iota(image.type.size)(), image.shape), -1, 1)
                found = move_axis(Take(0)(reshape(places, [image.type.size]), found), 1, -1)
            return call.give(call.positions(found))[0]

    def max_unpool(self, x: Operand, indices: Operand, /, shape: ShapeLike, **result: Unpack[Result]) -> Tensor:
        """Zeros of `shape`, with each element of `x` at the flat position that `max_pool_indices` gave it."""
        with self._call("max_unpool", result) as call:
            value, places = call.real(x, "x", NUMERIC), call.indices(indices)
            return call.finish(unpool(value, places, call.shape("shape", shape)))
