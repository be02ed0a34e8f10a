"""Non-maximum suppression."""

from __future__ import annotations

import numpy as np

from dunnock.formats.onnx.writer.standard import standard, stored_data, writes
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.errors import error
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT32, INT64, TensorType
from dunnock.ir.values import Value, apply, constant
from dunnock.ops.control import DataSize, WithSizes
from dunnock.ops.primitives.movement import Concat, Reshape, Slice, broadcast_to, narrow, reshape
from dunnock.ops.primitives.nms import NonMaxSuppression, table_of_kept_rows
from dunnock.passes.data_sizes import definitions_of

_KEPT = dims.symbol("kept boxes")
"""Only gives ONNX's result a type. No node computes it."""


def _selected_indices(
    op: NonMaxSuppression, rows: Dim, boxes: Value, scores: Value, limit: Value, *thresholds: Value
) -> Value:
    """ONNX's own node, whose result has a row for each kept box and no more."""
    remedy = "keep the original file, or cut the model before this node with with_outputs"
    if len(thresholds) == 3 or boxes.dtype != FLOAT32:
        raise error("it cannot be saved, because ONNX has neither soft suppression nor any in float64", remedy)
    max_iou, *min_score = thresholds
    if op.removes_at_threshold:
        if (given := stored_data(max_iou)) is None or not given > 0:
            raise error("it cannot be saved, because its overlap threshold is not a constant above 0", remedy)
        max_iou = constant(np.nextafter(given, np.float32(0)))
    if op.max_per_class < dims.LARGEST_SYMBOL:
        limit = apply("minimum", limit, op.max_per_class)
    settings = (reshape(setting, [1]) for setting in (limit, max_iou, *min_score))
    result = TensorType(INT64, (rows, 3))
    return standard("NonMaxSuppression", result, boxes, scores, *settings, center_point_box=int(op.is_centered))


def _count_of(selected: Value) -> Value:
    return standard("Shape", TensorType(INT64, (1,)), selected, end=1)


def _table_counted_by(count: Value) -> Value | None:
    """The inverse of `kept_count`, or None for any other value."""
    while isinstance(count.op, Reshape | Slice | WithSizes):
        source = count.inputs[0]
        if isinstance(source.op, NonMaxSuppression) and count.op == Slice(0, source.shape[0] - 1, 1):
            return source
        count = source
    return None


def write_truncated_tables(graph: Graph) -> Graph:
    """A table that is cut to its count is just ONNX's result, so that it need not be padded first."""
    definitions = definitions_of(graph)
    tables = {name: table for name, node in definitions.items() if (table := _table_counted_by(node.inputs[0]))}
    selected: dict[str, Value] = {}

    def write(node: Value, copy: Value) -> Value | None:
        if isinstance(node.op, NonMaxSuppression):
            for name in (name for name, table in tables.items() if table is node):
                selected[name] = _selected_indices(node.op, dims.symbol(name), *copy.inputs)
        elif isinstance(node.op, DataSize) and node.op.name in tables:
            return copy.with_inputs((reshape(_count_of(selected[node.op.name]), ()),))
        elif isinstance(node.op, Slice) and (size := dims.symbol_name(node.op.count)) and size in tables:
            source = table_of_kept_rows(node.inputs[0]) or node.inputs[0]
            if source is tables[size] and node.op == Slice(0, 0, node.op.count):
                return selected[size]
        return None

    return graph.mapped(write) if tables else graph


@writes(NonMaxSuppression)
def _non_max_suppression(op: NonMaxSuppression, node: Value, *inputs: Value) -> Value:
    selected = _selected_indices(op, _KEPT, *inputs)
    room = node.shape[0] - 1
    padded = Concat(0)(selected, broadcast_to(constant(0, INT64), (room, 3)))
    return Concat(0)(narrow(padded, 0, 0, room), broadcast_to(_count_of(selected), (1, 3)))
