"""Operators that read an image at points which another tensor gives."""

from __future__ import annotations

import math

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.converters.windows import channels_first, channels_last, stated_window
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.rules import Checker, invalid
from dunnock.ir.types import FLOAT64, DType
from dunnock.ir.values import Value, cast, constant
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.interpolation import (
    Tap,
    clamped,
    cubic_taps,
    interpolate,
    linear_taps,
    near_axis,
    nearest_taps,
    reflected,
    zero_outside,
)
from dunnock.ops.functions.numerics import widened
from dunnock.ops.functions.rearranging import pick
from dunnock.ops.functions.window_positions import window_coordinates
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Concat, along, broadcast_to, move_axis, reshape, transpose
from dunnock.ops.primitives.sources import Iota
from dunnock.ops.window import slide

_TAPS = {"linear": linear_taps, "nearest": nearest_taps, "cubic": cubic_taps}
_OLD_TAPS = {"bilinear": linear_taps, "nearest": nearest_taps, "bicubic": cubic_taps}


def _grid_taps(node: Node, unit: Value, extent: Dim) -> list[Tap]:
    """`unit` runs from -1 to 1 along the axis."""
    modes, aligns = _OLD_TAPS if node.opset < 20 else _TAPS, node.flag("align_corners")
    taps, padding = modes[node.choice("mode", modes)], node.choice("padding_mode", ("zeros", "border", "reflection"))
    coordinate = (unit + 1) / 2 * (extent - 1) if aligns else ((unit + 1) * extent - 1) / 2
    if padding == "reflection":
        return [reflected(tap, extent, repeats_edge=not aligns) for tap in taps(coordinate)]
    return [
        (zero_outside if padding == "zeros" else clamped)(tap, extent) for tap in taps(near_axis(coordinate, extent))
    ]


@converts("GridSample")
def _grid_sample(node: Node) -> Value:
    x = node.input(min_rank=3)
    batch, _, *space = x.shape
    grid = widened(node.floating(1, min_rank=x.rank))
    grid = expect_shape(grid, (batch, *grid.shape[1 : x.rank - 1], len(space)), "grid")
    axes = [
        _grid_taps(node, pick(grid, grid.rank - 1, len(space) - 1 - axis), extent) for axis, extent in enumerate(space)
    ]
    real = widened(x) if widened(x).dtype.kind == "f" else cast(x, FLOAT64)
    return channels_first(cast(interpolate(channels_last(real), along(Iota(batch)(), 0, x.rank - 1), axes), x.dtype))


def _unit_positions(extent: Dim, aligns: bool, dtype: DType) -> Value:
    doubled = cast(Iota(extent)(), dtype) * 2
    return (doubled / dims.maximum(extent - 1, 1) if aligns else (doubled + 1) / extent) - 1


@converts("AffineGrid")
def _affine_grid(node: Node) -> Value:
    theta, size, aligns = widened(node.floating()), node.extents(1, "size"), node.flag("align_corners")
    if len(size) not in (4, 5):
        raise invalid(f"its size must have 4 or 5 numbers, but is {size}")
    batch, _, *space = size
    rank = len(space)
    theta = expect_shape(theta, (batch, rank, rank + 1), "theta")
    columns = [along(_unit_positions(extent, aligns, theta.dtype), axis, rank + 1) for axis, extent in enumerate(space)]
    points = Concat(rank)(*(broadcast_to(x, (*space, 1)) for x in (*reversed(columns), constant(1, theta.dtype))))
    moved = MatMul()(reshape(points, (dims.product(space), rank + 1)), move_axis(theta, 1, 2))
    return cast(reshape(moved, (batch, *space, rank)), node.input().dtype)


@converts("DeformConv")
def _deform_conv(node: Node) -> Value:
    """Explicit im2col and a GEMM: each tap of each window is interpolated at its own offset, and masked."""
    x = node.floating(min_rank=3)
    weights = node.input(1, min_rank=x.rank)
    groups = node.positive("group", 1)
    parts = node.positive("offset_group", 1)
    filters, depth, *sizes = map(node.pin, weights.shape)
    stated = node.integers("kernel_shape", sizes)
    channels = depth * groups
    if list(stated) != sizes or filters % groups or channels % parts:
        raise invalid(f"its kernel_shape, group and offset_group do not fit the weights {weights.type}")
    window = stated_window(node, sizes)
    space = x.shape[2:]
    rank = len(sizes)
    places = math.prod(sizes)
    batch, *positions = slide(Checker(), window, channels_last(x).type)
    points = dims.product(positions)

    offsets = widened(expect_shape(node.input(2), (batch, parts * places * rank, *positions), "offsets"))
    offsets = move_axis(reshape(offsets, (batch * parts, places, rank, points)), 2, -1)
    axes = []
    for axis, (start, extent) in enumerate(zip(window_coordinates(window, space), space)):
        start = cast(reshape(broadcast_to(start, (*sizes, *positions)), (places, points)), offsets.dtype)
        coordinate = near_axis(start + pick(offsets, offsets.rank - 1, axis), extent)
        axes.append([zero_outside(tap, extent) for tap in linear_taps(coordinate)])
    images = widened(expect_shape(x, (batch, channels, *space), "input"))
    images = channels_last(reshape(images, (batch * parts, channels // parts, *space)))
    samples = interpolate(images, along(Iota(batch * parts)(), 0, 3), axes)
    if (mask := node.optional(4)) is not None:
        mask = widened(expect_shape(mask, (batch, parts * places, *positions), "mask"))
        samples = samples * reshape(mask, (batch * parts, places, points, 1))

    rows = transpose(reshape(samples, (batch, parts, places, points, channels // parts)), (0, 3, 1, 4, 2))
    rows = move_axis(reshape(rows, (batch * points, groups, depth * places)), 1, 0)
    columns = move_axis(reshape(widened(weights), (groups, filters // groups, depth * places)), 1, 2)
    result = reshape(move_axis(MatMul()(rows, columns), 0, 1), (batch, *positions, filters))
    if (bias := node.optional(3)) is not None:
        result = result + widened(expect_shape(bias, [filters], "bias"))
    return channels_first(cast(result, x.dtype))
