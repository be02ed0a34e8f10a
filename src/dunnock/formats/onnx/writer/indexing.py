"""Operators that choose, write or order elements by index."""

from __future__ import annotations

from dunnock.formats.onnx.writer.reductions import in_signed_order
from dunnock.formats.onnx.writer.standard import LaterOutput, Standard, standard, vector, writes
from dunnock.ir.types import FLOAT32, INT32, INT64, UINT8, TensorType
from dunnock.ir.values import Value, cast, where
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import along, broadcast_to, narrow, pad, reshape
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sorting import ArgSort

_REDUCTIONS = {None: "none", "add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


@writes(Take)
def _take(op: Take, node: Value, x: Value, indices: Value) -> Value:
    return standard("Gather", node.type, x, indices if indices.dtype == INT32 else cast(indices, INT64), axis=op.axis)


@writes(Scatter)
def _scatter(op: Scatter, node: Value, x: Value, indices: Value, updates: Value) -> Value:
    """Not as ScatterND, which may apply its updates in any order."""
    if op.function is not None and (x.dtype.kind == "b" or (x.dtype.kind == "f" and x.dtype.itemsize == 2)):
        wide = UINT8 if x.dtype.kind == "b" else FLOAT32
        return cast(op(cast(x, wide), indices, cast(updates, wide)), x.dtype)
    # Negative indices go to a spare row. It comes first, so that an index which is too large stays out of range.
    zeros, rows = (0,) * x.rank, cast(reshape(indices, [indices.type.size]), INT64)
    grown, updates = pad(x, (1, *zeros[1:]), zeros), reshape(updates, (*rows.shape, *x.shape[1:]))
    places = broadcast_to(along(where(rows < 0, 0, rows + 1), 0, x.rank), updates.shape)
    result = standard("ScatterElements", grown.type, grown, places, updates, reduction=_REDUCTIONS[op.function])
    return narrow(result, 0, 1, x.shape[0])


@writes(ArgSort)
def _arg_sort(op: ArgSort, node: Value, x: Value) -> Value:
    x = x if x.dtype.kind == "f" else in_signed_order(x)
    attributes = ("axis", op.axis), ("largest", int(op.descending))
    ordered = Standard("TopK", attributes, TensorType(x.dtype, x.shape), outputs=2)(x, vector([x.shape[op.axis]]))
    return LaterOutput(1, node.type)(ordered)
