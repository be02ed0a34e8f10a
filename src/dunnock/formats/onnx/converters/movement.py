"""Operators that rearrange, repeat, cut or pad."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.converters.windows import channels_first, channels_last
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.graph import Checker, Operand, Value
from dunnock.ops.base import broadcast_shapes, invalid, mismatch, normalize_axes, with_extent
from dunnock.ops.elementwise import apply, clip
from dunnock.ops.indexing import Take
from dunnock.ops.movement import Concat, broadcast_to, narrow, pad, reshape, transpose
from dunnock.ops.sources import Iota


@converts("Transpose")
def _transpose(node: Node) -> Value:
    x = node.input()
    return transpose(x, node.integers("perm", range(x.rank)[::-1]))


@converts("Concat")
def _concat(node: Node) -> Value:
    parts = node.all_inputs()
    axis = node.axis(parts[0].rank)
    return parts[0] if len(parts) == 1 else Concat(axis)(*parts)


@converts("Split")
def _split(node: Node) -> list[Value]:
    x, count = node.input(), len(node.output_names)
    axis = node.axis(x.rank, 0)
    extent = x.shape[axis]
    sizes: Sequence[Dim] = node.integers("split", ()) if node.opset < 13 else ()
    if node.opset >= 13 and node.optional(1) is not None:
        sizes = node.extents(1, "split")
    if not sizes and node.has("num_outputs"):
        if node.integer("num_outputs") != count:
            raise invalid(f"its num_outputs is {node.integer('num_outputs')}, but it has {count} outputs")
        size = dims.ceil_div(extent, count)
        sizes = [*[size] * (count - 1), extent - size * (count - 1)]
    sizes = sizes or [extent // count] * count
    if len(sizes) != count or dims.equal(sum(sizes), extent) == 0:
        raise mismatch(f"the sizes {list(sizes)} do not split axis {axis} of {x.type} into {count} parts")
    # Where the sum is not known to match, this reshape checks it once the sizes are.
    x = reshape(x, with_extent(x.shape, axis, sum(sizes)))
    starts = itertools.accumulate([0, *sizes])
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes)]


@converts("Expand")
def _expand(node: Node) -> Value:
    x = node.input()
    return broadcast_to(x, broadcast_shapes(Checker(), tuple(node.extents(1, "shape")), x.shape))


@converts("Tile")
def _tile(node: Node) -> Value:
    x, repeats = node.input(), node.extents(1, "repeats")
    if len(repeats) != x.rank:
        raise invalid(f"it needs one repeat for each axis of {x.type}, but has {repeats}")
    spaced = reshape(x, [*itertools.chain(*((1, extent) for extent in x.shape))])
    repeated = broadcast_to(spaced, [*itertools.chain(*zip(repeats, x.shape))])
    return reshape(repeated, [repeat * extent for repeat, extent in zip(repeats, x.shape)])


def _position(index: Dim, extent: Dim) -> Dim:
    """A slice bound counted from the start. Exporters write a huge number for "to the end"."""
    if isinstance(index, int) and not isinstance(extent, int) and abs(index) >= dims.LARGEST_SYMBOL:
        return extent if index > 0 else -1
    return index if index == extent else dims.select(dims.at_least(index, 0), index, index + extent)


def _slice_axis(x: Value, axis: int, start: Dim, end: Dim, step: int) -> Value:
    extent = x.shape[axis]
    start, end = _position(start, extent), _position(end, extent)
    if (start, end, step) == (0, extent, 1):
        return x
    start = dims.maximum(start, 0)
    if step > 0:
        distance = dims.minimum(end, extent) - start
    else:
        start = dims.minimum(start, extent - 1)
        distance = start - dims.maximum(end, -1)
    count = dims.maximum(dims.ceil_div(distance, abs(step)), 0)
    return narrow(x, axis, 0 if count == 0 else start, count, 1 if count in (0, 1) else step)


@converts("Slice")
def _slice(node: Node) -> Value:
    x = node.input()
    starts: Sequence[Dim]
    ends: Sequence[Dim]
    if node.opset < 10:
        starts, ends, steps = node.integers("starts"), node.integers("ends"), tuple[int, ...]()
    else:
        starts, ends, steps = node.extents(1, "starts"), node.extents(2, "ends"), node.fixed_integers(4, "steps")
    axes = normalize_axes(node.axes(3, input_since=10) or tuple(range(len(starts))), x.rank)
    steps = steps or (1,) * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise invalid("its starts, ends, axes and steps must be equally long, and no step may be 0")
    for axis, start, end, step in zip(axes, starts, ends, steps):
        x = _slice_axis(x, axis, start, end, step)
    return x


def _cut(x: Value, axis: int, before: Dim, after: Dim) -> Value:
    """Remove what negative amounts of padding ask for."""
    start, excess = (dims.maximum(amount, 0) - amount for amount in (before, after))
    return narrow(x, axis, start, x.shape[axis] - start - excess)


def _pad_from_itself(x: Value, axis: int, before: Dim, after: Dim, mode: str) -> Value:
    if before == after == 0:
        return x
    extent = x.shape[axis]
    positions = Iota(before + extent + after)() - before
    if mode == "edge":
        positions = clip(positions, 0, extent - 1)
    elif mode == "wrap":
        positions = apply("remainder", positions, extent)
    else:
        period = dims.maximum(2 * (extent - 1), 1)
        phase = apply("remainder", positions, period)
        positions = apply("minimum", phase, apply("subtract", period, phase))
    return Take(axis)(x, positions)


@converts("Pad")
def _pad(node: Node) -> Value:
    x, mode = node.input(), node.choice("mode", ("constant", "reflect", "edge", "wrap"))
    fill: Operand
    if node.opset < 11:
        pads: Sequence[Dim] = node.integers("pads")
        fill = node.number("value", 0)
    else:
        pads, given = node.extents(1, "pads"), node.optional(2)
        fill = 0 if given is None or given.type.size == 0 else reshape(given, ())
    axes = normalize_axes(node.fixed_integers(3, "axes"), x.rank) or range(x.rank)
    if len(pads) != 2 * len(axes):
        raise invalid(f"it needs {2 * len(axes)} pads for {x.type}, but has {list(pads)}")
    amounts = dict(zip(axes, zip(pads, pads[len(axes) :])))
    if mode == "constant":
        before, after = ([dims.maximum(amounts.get(axis, (0, 0))[end], 0) for axis in range(x.rank)] for end in (0, 1))
        x = pad(x, before, after, fill)
    for axis, (first, last) in amounts.items():
        x = _cut(x, axis, first, last)
        if mode != "constant":
            x = _pad_from_itself(x, axis, dims.maximum(first, 0), dims.maximum(last, 0), mode)
    return x


def _blocks(node: Node) -> tuple[Value, int, bool]:
    """The image with its channels last, the block size, and whether a block's elements are adjacent channels."""
    x = node.input()
    if x.rank != 4:
        raise invalid(f"its input must have 4 axes, but is {x.type}")
    return channels_last(x), node.positive("blocksize"), node.choice("mode", ("DCR", "CRD")) == "CRD"


@converts("DepthToSpace")
def _depth_to_space(node: Node) -> Value:
    x, size, adjacent = _blocks(node)
    batch, height, width, channels = x.shape
    depth = channels // (size * size)
    if adjacent:
        blocks = transpose(reshape(x, (batch, height, width, depth, size, size)), (0, 1, 4, 2, 5, 3))
    else:
        blocks = transpose(reshape(x, (batch, height, width, size, size, depth)), (0, 1, 3, 2, 4, 5))
    return channels_first(reshape(blocks, (batch, height * size, width * size, depth)))


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Value:
    x, size, adjacent = _blocks(node)
    batch, height, width, channels = x.shape
    blocks = reshape(x, (batch, height // size, size, width // size, size, channels))
    blocks = transpose(blocks, (0, 1, 3, 5, 2, 4) if adjacent else (0, 1, 3, 2, 4, 5))
    return channels_first(reshape(blocks, (*blocks.shape[:3], channels * size * size)))
