"""Pooling and resizing, and the window options that convolution shares."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.formats.problems import unsupported
from dunnock.formats.tflite.converters.activations import activated
from dunnock.formats.tflite.converters.arithmetic import round_half_away
from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.graph import Value
from dunnock.ir.types import FLOAT32
from dunnock.ops.base import invalid
from dunnock.ops.elementwise import apply, as_value, cast
from dunnock.ops.pooling import AveragePool, Pool
from dunnock.ops.resampling import blend, take_clamped
from dunnock.ops.sources import Iota
from dunnock.ops.window import Window, WindowAxis, padded_same


def window_of(node: Node, sizes: Sequence[int], space: Shape) -> Window:
    """The window that slides over a tensor with the spatial extents `space`."""
    window = tuple(
        WindowAxis(size, node.positive(f"stride_{axis}"), node.positive(f"dilation_{axis}_factor", 1))
        for size, axis in zip(sizes, "dhw"[-len(sizes) :])
    )
    return tuple(map(padded_same, window, space)) if node.choice("padding", ("SAME", "VALID")) == "SAME" else window


@converts("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def _pool(node: Node) -> Value:
    x = node.copied(rank=4)
    window = window_of(node, [node.positive("filter_height"), node.positive("filter_width")], x.shape[1:3])
    if node.operator == "MAX_POOL_2D":
        return activated(node, Pool("maximum", window)(x))
    average = AveragePool(window, ((0, 0), (0, 0)))
    return activated(node, average(x) if node.operator == "AVERAGE_POOL_2D" else apply("sqrt", average(x * x)))


def _source_positions(old: Dim, new: Dim, *, aligns_corners: bool, offset: float) -> Value:
    """In float32 and in LiteRT's order, because the nearest neighbour of a tie hangs on the rounding."""
    ends = dims.at_least(new, 2) if aligns_corners else 0
    step = as_value(old - ends, FLOAT32) / as_value(new - ends, FLOAT32)
    return (cast(Iota(new)(), FLOAT32) + offset) * step


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(node: Node) -> Value:
    x, sizes = node.copied(rank=4), node.extents(1, "size", 2)
    aligns_corners, offset = node.option("align_corners"), 0.5 if node.option("half_pixel_centers") else 0
    is_bilinear = node.operator == "RESIZE_BILINEAR"
    if is_bilinear and aligns_corners and offset:
        raise invalid("it has both align_corners and half_pixel_centers, which exclude each other")
    if is_bilinear and x.dtype.kind != "f":
        raise unsupported(f"interpolation of {x.dtype} that has no scale", "cast to float32 before resizing")
    for axis in (2, 1):
        old, new = x.shape[axis], sizes[axis - 1]
        if old == new and not (aligns_corners and offset):
            continue
        positions = _source_positions(old, new, aligns_corners=aligns_corners, offset=offset)
        if is_bilinear:
            positions = positions - offset
            below = apply("floor", positions)
            x = blend(x, axis, [below, below + 1], [1 - (positions - below), positions - below])
        else:
            x = take_clamped(x, axis, round_half_away(positions) if aligns_corners else apply("floor", positions))
    return x
