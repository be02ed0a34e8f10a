"""Operators that put the contents of windows back into an image."""

from __future__ import annotations

import math

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.converters.windows import channels_first, per_axis, stated_window
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.rules import invalid
from dunnock.ir.types import BOOL
from dunnock.ir.values import Value, as_value
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.window_positions import unpool, window_positions
from dunnock.ops.primitives.movement import broadcast_to, move_axis, reshape, transpose
from dunnock.ops.primitives.scattering import Scatter


@converts("MaxUnpool")
def _max_unpool(node: Node) -> Value:
    """The indices count through the result, as those of the MaxPool whose input had that shape do."""
    x = node.input(min_rank=3)
    node.integers("kernel_shape")
    window = stated_window(node, per_axis(node, "kernel_shape", x.rank - 2, 1))
    space = [(n - 1) * axis.stride + axis.span - axis.before - axis.after for axis, n in zip(window, x.shape[2:])]
    shape = [*x.shape[:2], *space] if node.optional(2) is None else node.extents(2, "output_shape")
    if len(shape) != x.rank:
        raise invalid(f"its output_shape must have {x.rank} numbers, but is {shape}")
    return unpool(x, node.input(1), shape)


@converts("Col2Im")
def _col2im(node: Node) -> Value:
    x, space, sizes = node.input(min_rank=3), tuple(node.extents(1, "image_shape")), node.fixed(2, "block_shape", "i")
    if not sizes or len(space) != len(sizes) or min(sizes) < 1:
        raise invalid(f"its block_shape {sizes} must have a positive size for each axis of the image {list(space)}")
    positions, places = window_positions(stated_window(node, sizes), space), math.prod(sizes)
    batch, channels, blocks = x.shape[0], x.shape[1] // places, dims.product(positions.shape[len(sizes) :])
    x = reshape(expect_shape(x, (batch, channels * places, blocks), "input"), (batch * channels, places * blocks))
    blank = broadcast_to(as_value(0, x.dtype), (dims.product(space), batch * channels))
    add = Scatter("maximum" if x.dtype == BOOL else "add")
    image = add(blank, reshape(positions, [places * blocks]), transpose(x, (1, 0)))
    return channels_first(move_axis(reshape(image, (*space, batch, channels)), -2, 0))
