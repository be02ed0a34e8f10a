"""Operators that move elements, or count."""

from __future__ import annotations

from dunnock.formats.onnx.writer.standard import standard, vector, writes
from dunnock.ir import dims
from dunnock.ir.types import INT32, INT64
from dunnock.ir.values import Value, cast, constant, extents
from dunnock.ops.primitives.movement import BroadcastTo, Concat, Pad, Reshape, Slice, Transpose
from dunnock.ops.primitives.sources import Iota

_COPIED, _INFERRED = 0, -1


@writes(Reshape)
def _reshape(op: Reshape, node: Value, x: Value) -> Value:
    """With a constant shape where ONNX's placeholders allow one."""
    if 0 not in op.shape:
        copied = [
            _COPIED if not isinstance(extent, int) and x.shape[axis : axis + 1] == (extent,) else extent
            for axis, extent in enumerate(op.shape)
        ]
        if dims.is_static(copied):
            return standard("Reshape", node.type, x, vector(copied))
        if sum(not isinstance(extent, int) for extent in op.shape) == 1:
            inferred = [extent if isinstance(extent, int) else _INFERRED for extent in op.shape]
            return standard("Reshape", node.type, x, vector(inferred))
    return standard("Reshape", node.type, x, vector(op.shape), allowzero=1)


@writes(Transpose)
def _transpose(op: Transpose, node: Value, x: Value) -> Value:
    return standard("Transpose", node.type, x, perm=op.order)


@writes(BroadcastTo)
def _broadcast_to(op: BroadcastTo, node: Value, x: Value) -> Value:
    return standard("Expand", node.type, x, vector(op.shape))


@writes(Concat)
def _concat(op: Concat, node: Value, *parts: Value) -> Value:
    return standard("Concat", node.type, *parts, axis=op.axis)


@writes(Slice)
def _slice(op: Slice, node: Value, x: Value) -> Value:
    start = dims.maximum(op.start, 0)  # An empty slice may start anywhere.
    end = start + op.count * op.step
    if op.step < 0:  # Counted from the far end, where there is a number for "before the first".
        end = dims.minimum(end - x.shape[op.axis], -1)
    steps = [] if op.step == 1 else [vector([op.step])]
    return standard("Slice", node.type, x, vector([start]), vector([end]), vector([op.axis]), *steps)


@writes(Pad)
def _pad(op: Pad, node: Value, x: Value, fill: Value) -> Value:
    if x.dtype.kind in "iu" and x.dtype.itemsize == 2:
        return cast(op(cast(x, INT32), cast(fill, INT32)), x.dtype)
    return standard("Pad", node.type, x, vector(op.before + op.after), fill)


@writes(Iota)
def _iota(op: Iota, node: Value) -> Value:
    return standard("Range", node.type, constant(0, INT64), extents((op.count,), ()), constant(1, INT64))
