"""The window attributes and the change of layout that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.formats.onnx.node import Node
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.rules import invalid
from dunnock.ir.values import Value
from dunnock.ops.primitives.movement import move_axis
from dunnock.ops.window import Window, WindowAxis, padded_same, with_padding


def channels_last(x: Value) -> Value:
    return move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return move_axis(x, -1, 1)


def per_axis(node: Node, name: str, count: int, least: int) -> tuple[int, ...]:
    """A list attribute of `count` numbers, for which the least allowed is also the default."""
    numbers = node.integers(name, ()) or (least,) * count
    if len(numbers) != count or min(numbers) < least:
        raise invalid(f"its {name} must be {count} numbers of at least {least} for this input, but are {list(numbers)}")
    return numbers


def auto_pad(node: Node) -> str:
    return node.choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def stated_window(node: Node, sizes: Sequence[int]) -> Window:
    """The window with the padding that `pads` gives."""
    rank = len(sizes)
    pads = per_axis(node, "pads", 2 * rank, 0)
    if any(pads) and auto_pad(node) != "NOTSET":
        raise invalid(f"it has both pads={list(pads)} and auto_pad={auto_pad(node)!r}, which exclude each other")
    strides, dilations = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    return tuple(map(WindowAxis, sizes, strides, dilations, pads[:rank], pads[rank:]))


def share_padding(axis: WindowAxis, total: Dim, mode: str) -> WindowAxis:
    """Half on each side. An odd one goes at the end only for SAME_UPPER."""
    return with_padding(axis, total, odd_at_end=mode == "SAME_UPPER")


def sliding_window(node: Node, sizes: Sequence[int], space: Shape) -> Window:
    window, mode = stated_window(node, sizes), auto_pad(node)
    if not mode.startswith("SAME"):
        return window
    return tuple(padded_same(axis, extent, odd_at_end=mode == "SAME_UPPER") for axis, extent in zip(window, space))
