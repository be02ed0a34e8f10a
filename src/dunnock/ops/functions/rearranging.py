"""Moves that several file formats have, written with the few that are primitives."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.errors import error
from dunnock.ir.rules import invalid, mismatch, with_extent
from dunnock.ir.values import Value, apply, clip
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import broadcast_to, narrow, pad, reshape, transpose
from dunnock.ops.primitives.sources import Iota


def _position(index: Dim, extent: Dim) -> Dim:
    """A slice bound counted from the start. Exporters write a huge number for "to the end"."""
    if isinstance(index, int) and not isinstance(extent, int) and abs(index) >= dims.LARGEST_SYMBOL:
        return extent if index > 0 else -1
    return index if index == extent else dims.select(dims.at_least(index, 0), index, index + extent)


def slice_axis(x: Value, axis: int, start: Dim, end: Dim, step: int) -> Value:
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


def slice_as_numpy(x: Value, axis: int, start: Dim, end: Dim, step: int) -> Value:
    """A backward slice that starts before the first element is empty, where ONNX's takes that element."""
    if step < 0 and start != -1:
        end = dims.select(dims.at_least(start + x.shape[axis], 0), end, x.shape[axis])
    return slice_axis(x, axis, start, end, step)


def pad_from_itself(x: Value, axis: int, before: Dim, after: Dim, mode: str) -> Value:
    if before == after == 0:
        return x
    extent = x.shape[axis]
    positions = Iota(before + extent + after)() - before
    if mode == "edge":
        positions = clip(positions, 0, extent - 1)
    elif mode == "wrap":
        positions = apply("remainder", positions, extent)
    else:
        positions = mirrored(positions, extent, repeats_edge=mode == "symmetric")
    return Take(axis)(x, positions)


def mirrored(positions: Value, extent: Dim, *, repeats_edge: bool) -> Value:
    period = 2 * extent if repeats_edge else dims.maximum(2 * extent - 2, 1)
    phase = apply("remainder", positions, period)
    return apply("minimum", phase, apply("subtract", period - repeats_edge, phase))


def split(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    if dims.equal(sum(sizes), x.shape[axis]) == 0:
        raise mismatch(f"the sizes {list(sizes)} do not split axis {axis} of {x.type} into {len(sizes)} parts")
    # Where the sum is not known to match, this reshape checks it once the sizes are.
    x = reshape(x, with_extent(x.shape, axis, sum(sizes)))
    starts = itertools.accumulate([0, *sizes])
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes)]


def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    if len(repeats) != x.rank:
        raise invalid(f"it needs one repeat for each axis of {x.type}, but has {repeats}")
    spaced = reshape(x, [*itertools.chain(*((1, extent) for extent in x.shape))])
    repeated = broadcast_to(spaced, [*itertools.chain(*zip(repeats, x.shape))])
    return reshape(repeated, [repeat * extent for repeat, extent in zip(repeats, x.shape)])


def depth_to_space(x: Value, size: int, *, adjacent: bool = False) -> Value:
    """Channels last. With `adjacent`, the elements of a block are neighbouring channels."""
    batch, height, width, channels = x.shape
    depth = channels // (size * size)
    if adjacent:
        blocks = transpose(reshape(x, (batch, height, width, depth, size, size)), (0, 1, 4, 2, 5, 3))
    else:
        blocks = transpose(reshape(x, (batch, height, width, size, size, depth)), (0, 1, 3, 2, 4, 5))
    return reshape(blocks, (batch, height * size, width * size, depth))


def space_to_depth(x: Value, size: int, *, adjacent: bool = False) -> Value:
    """Channels last. With `adjacent`, the elements of a block are neighbouring channels."""
    batch, height, width, channels = x.shape
    blocks = reshape(x, (batch, height // size, size, width // size, size, channels))
    blocks = transpose(blocks, (0, 1, 3, 5, 2, 4) if adjacent else (0, 1, 3, 2, 4, 5))
    return reshape(blocks, (*blocks.shape[:3], channels * size * size))


def reshape_open(x: Value, extents: Sequence[Dim]) -> Value:
    """One of `extents` may be -1, for whatever is left."""
    shape = list(extents)
    if -1 in shape:
        axis = shape.index(-1)
        others = with_extent(tuple(shape), axis)
        if -1 in others or 0 in others:
            raise invalid(f"its shape {shape} leaves the size of the -1 open")
        shape[axis] = dims.floor_div(x.type.size, dims.product(others))
    return reshape(x, shape)


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    """With no `axes`, all of size 1 go."""
    is_one = [dims.equal(extent, 1) for extent in x.shape]
    if not axes:
        if not dims.is_static(is_one):
            raise error(
                f"it names no axes, so the rank of its result depends on the sizes of {x.type}",
                "name the axes to squeeze, or export the model with fixed input shapes",
            )
        axes = tuple(axis for axis in range(x.rank) if is_one[axis] == 1)
    if any(is_one[axis] == 0 for axis in axes):
        raise mismatch(f"the axes {list(axes)} of {x.type} must have size 1 to be squeezed")
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


def space_to_batch(x: Value, blocks: Sequence[int], before: Sequence[Dim], after: Sequence[Dim]) -> Value:
    """Channels last. The spatial axes are padded first."""
    x = pad(x, [0, *before, 0], [0, *after, 0])
    batch, *space, channels = x.shape
    space = [extent // block for extent, block in zip(space, blocks)]
    x = reshape(x, [batch, *itertools.chain(*zip(space, blocks)), channels])
    x = transpose(x, [*range(2, x.rank - 1, 2), 0, *range(1, x.rank, 2)])
    return reshape(x, [batch * dims.product(blocks), *space, channels])


def batch_to_space(x: Value, blocks: Sequence[int], before: Sequence[Dim], after: Sequence[Dim]) -> Value:
    """Channels last. The spatial axes are cropped afterwards."""
    rank, (batch, *space, channels) = len(blocks), x.shape
    batch = batch // dims.product(blocks)
    x = reshape(x, [*blocks, batch, *space, channels])
    x = transpose(x, [rank, *itertools.chain(*((rank + 1 + axis, axis) for axis in range(rank))), x.rank - 1])
    x = reshape(x, [batch, *(extent * block for extent, block in zip(space, blocks)), channels])
    for axis, (start, end) in enumerate(zip(before, after), 1):
        x = narrow(x, axis, start, x.shape[axis] - start - end)
    return x


def pick(x: Value, axis: int, position: Dim) -> Value:
    """One position of an axis, which then goes. A negative one counts from the end."""
    position = dims.select(dims.at_least(position, 0), position, position + x.shape[axis])
    return reshape(narrow(x, axis, position, 1), with_extent(x.shape, axis))
