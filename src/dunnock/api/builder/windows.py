"""The layouts and the window settings that convolution, pooling and resampling share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from dunnock.api.builder.call import Call
from dunnock.api.builder.tensor import Amounts
from dunnock.ir.dims import Shape
from dunnock.ir.values import Value
from dunnock.ops.primitives.movement import move_axis
from dunnock.ops.window import Window, WindowAxis, padded_same

Padding: TypeAlias = Literal["valid", "same"] | Amounts


class Layout:
    """Operators work with the channels last, wherever the caller has them."""

    def __init__(self, call: Call, channels_first: object) -> None:
        self.is_first = call.flag("channels_first", channels_first)

    def inward(self, x: Value) -> Value:
        return move_axis(x, 1, -1) if self.is_first else x

    def outward(self, x: Value) -> Value:
        return move_axis(x, -1, 1) if self.is_first else x


def window_of(
    call: Call, sizes: Sequence[int], space: Shape, strides: object, padding: object, dilations: object
) -> Window:
    """The padding "same" leaves a position for every stride of `space`, and pads the end where the amount is odd."""
    steps, gaps = call.integers("strides", strides, len(space), 1), call.integers("dilations", dilations, len(space), 1)
    window = tuple(map(WindowAxis, sizes, steps, gaps))
    if isinstance(padding, str):
        is_same = call.choice("padding", padding, ("same", "valid")) == "same"
        call.is_guessing |= padding not in ("same", "valid")
        return tuple(map(padded_same, window, space)) if is_same else window
    amounts = call.amounts("padding", padding, len(space))
    return tuple(replace(axis, before=before, after=after) for axis, before, after in zip(window, *amounts))
