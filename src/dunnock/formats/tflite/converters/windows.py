"""Pooling and resizing, and the window options that convolution shares."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.formats.tflite.converters.activations import activated
from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.node import Node
from dunnock.ir.dims import Shape
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.values import Value, apply
from dunnock.ops.functions.resampling import resize
from dunnock.ops.primitives.pooling import AveragePool, Pool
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


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(node: Node) -> Value:
    x, sizes = node.copied(rank=4), node.extents(1, "size", 2)
    aligns_corners, offset = node.option("align_corners"), 0.5 if node.option("half_pixel_centers") else 0
    is_bilinear = node.operator == "RESIZE_BILINEAR"
    if is_bilinear and aligns_corners and offset:
        raise invalid("it has both align_corners and half_pixel_centers, which exclude each other")
    if is_bilinear and x.dtype.kind != "f":
        raise unsupported(f"interpolation of {x.dtype} that has no scale", "cast to float32 before resizing")
    return resize(x, sizes, is_linear=is_bilinear, aligns_corners=aligns_corners, offset=offset)
