"""Operators that move elements. LiteRT's kernels take few axes, so neighbours that move together become one."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from dunnock.formats.tflite.writer.builtin import builtin, scalar, unwritable, vector, writes
from dunnock.formats.tflite.writer.pointwise import in_int32
from dunnock.ir import dims
from dunnock.ir.rules import with_extent
from dunnock.ir.types import FLOAT32, INT32, TensorType
from dunnock.ir.values import Value, apply, cast, constant, scalar_of, where
from dunnock.ops.intervals import Intervals
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import BroadcastTo, Concat, Pad, Reshape, Slice, Transpose, pad, reshape, transpose
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sources import Iota

_MOST_AXES = 4
_MOST_TRANSPOSED_AXES = 6
_SEGMENTS = {"add": "SUM", "multiply": "PROD", "maximum": "MAX", "minimum": "MIN"}


def _on_three_axes(x: Value, axis: int, change: Callable[[Value], Value]) -> Value:
    """`change` works on the middle one."""
    result = change(reshape(x, (dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :]))))
    return reshape(result, with_extent(x.shape, axis, result.shape[1]))


@writes(Reshape)
def _reshape(op: Reshape, node: Value, x: Value) -> Value:
    shape = op.shape
    if sum(not isinstance(extent, int) for extent in shape) == 1 and 0 not in shape:
        shape = tuple(extent if isinstance(extent, int) else -1 for extent in shape)
    return builtin("RESHAPE", node.type, x, vector(shape))


@writes(Transpose)
def _transpose(op: Transpose, node: Value, x: Value) -> Value:
    wide = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    places = [wide.index(axis) for axis in op.order if axis in wide]
    runs = [
        [wide[place] for _, place in run] for _, run in itertools.groupby(enumerate(places), lambda at: at[1] - at[0])
    ]
    if len(runs) < 2:
        return reshape(x, node.shape)
    if x.rank > _MOST_AXES and len(runs) < x.rank:
        stored = sorted(runs)
        merged = reshape(x, [dims.product(x.shape[axis] for axis in run) for run in stored])
        return reshape(transpose(merged, list(map(stored.index, runs))), node.shape)
    if x.rank > _MOST_TRANSPOSED_AXES:
        raise unwritable(f"which transposes at most {_MOST_TRANSPOSED_AXES} axes")
    return builtin("TRANSPOSE", node.type, x, vector(op.order))


@writes(BroadcastTo)
def _broadcast(op: BroadcastTo, node: Value, x: Value) -> Value:
    if x.rank == node.rank == 4 and x.dtype == FLOAT32 and x.shape == (op.shape[0], 1, 1, op.shape[3]):
        # Unlike a broadcast, every delegate has this.
        return builtin("RESIZE_NEAREST_NEIGHBOR", node.type, x, vector(op.shape[1:3]))
    return builtin("BROADCAST_TO", node.type, x, vector(op.shape))


@writes(Slice)
def _slice(op: Slice, node: Value, x: Value) -> Value:
    if x.rank > _MOST_AXES:
        return _on_three_axes(x, op.axis, Slice(1, op.start, op.count, op.step))
    zeros = (0,) * x.rank
    begin = vector(with_extent(zeros, op.axis, 0 if op.count == 0 else op.start))
    if op.step == 1 or op.count in (0, 1):
        count = -1 if op.start + op.count == x.shape[op.axis] and not isinstance(op.count, int) else op.count
        sizes = [extent if isinstance(extent, int) else -1 for extent in x.shape]
        return builtin("SLICE", node.type, x, begin, vector(with_extent(tuple(sizes), op.axis, count)))
    end = op.start + op.count * op.step
    if op.step < 0:  # A negative end counts from the far side, so it is stated as such.
        end = dims.maximum(end, -1) - x.shape[op.axis]
    others = 2**x.rank - 1 - 2**op.axis
    ends = vector(with_extent(zeros, op.axis, end))
    strides = vector(with_extent((1,) * x.rank, op.axis, op.step))
    return builtin("STRIDED_SLICE", node.type, x, begin, ends, strides, begin_mask=others, end_mask=others)


@writes(Concat)
def _concat(op: Concat, node: Value, *parts: Value) -> Value:
    if node.dtype.kind == "u" and node.dtype.itemsize < INT32.itemsize:  # LiteRT would rescale them.
        return cast(op(*in_int32(*parts)), node.dtype)
    return builtin("CONCATENATION", node.type, *parts, axis=op.axis)


@writes(Pad)
def _pad(op: Pad, node: Value, x: Value, fill: Value) -> Value:
    if x.rank > _MOST_AXES:
        for axis, (before, after) in enumerate(zip(op.before, op.after)):
            if (before, after) != (0, 0):
                x = _on_three_axes(x, axis, lambda rows: pad(rows, (0, before, 0), (0, after, 0), fill))  # noqa: B023
        return x
    amounts = reshape(vector(list(itertools.chain(*zip(op.before, op.after)))), (x.rank, 2))
    if scalar_of(fill) == 0 and x.dtype == FLOAT32:
        return builtin("PAD", node.type, x, amounts)
    return builtin("PADV2", node.type, x, amounts, fill)


@writes(Take)
def _take(op: Take, node: Value, x: Value, indices: Value) -> Value:
    if indices.dtype.itemsize < INT32.itemsize:
        indices = cast(indices, INT32)
    if not Intervals()(indices).starts_from(0):
        indices = where(indices < 0, indices + x.shape[op.axis], indices)
    return builtin("GATHER", node.type, x, indices, axis=op.axis)


@writes(Iota)
def _iota(op: Iota, node: Value) -> Value:
    if isinstance(op.count, int):
        return constant(np.arange(op.count), node.dtype)
    return cast(builtin("RANGE", TensorType(INT32, node.shape), scalar(0), scalar(op.count), scalar(1)), node.dtype)


def _by_segment(function: str, updates: Value, indices: Value, count: dims.Dim) -> Value:
    """A negative index is passed over, as in `Scatter`."""
    result = updates.type.with_shape((count, *updates.shape[1:]))
    return builtin(f"UNSORTED_SEGMENT_{_SEGMENTS[function]}", result, updates, indices, scalar(count))


@writes(Scatter)
def _scatter(op: Scatter, node: Value, x: Value, indices: Value, updates: Value) -> Value:
    count = indices.type.size
    indices = cast(reshape(indices, [count]), INT32)
    updates = reshape(updates, (count, *x.shape[1:]))
    if count == 0:
        return x
    if op.function is None:
        last = _by_segment("maximum", cast(Iota(count)(), INT32), indices, x.shape[0])
        is_kept = reshape(last < 0, (x.shape[0], *[1] * (x.rank - 1)))
        return where(is_kept, x, Take(0)(updates, apply("maximum", last, 0)))
    if x.dtype not in (FLOAT32, INT32):
        raise unwritable(f"which has no {x.dtype} kernel for it")
    return apply(op.function, x, _by_segment(op.function, updates, indices, x.shape[0]))
