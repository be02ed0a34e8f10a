"""Non-maximum suppression."""

from __future__ import annotations

import numpy as np

from dunnock.formats.onnx.writer.standard import standard, stored_data, writes
from dunnock.ir import dims
from dunnock.ir.errors import error
from dunnock.ir.types import FLOAT32, INT64, TensorType
from dunnock.ir.values import Value, apply, constant
from dunnock.ops.primitives.movement import Concat, broadcast_to, narrow, reshape
from dunnock.ops.primitives.nms import NonMaxSuppression

_KEPT = dims.symbol("kept boxes")
"""Only gives ONNX's result a type. No node computes it."""


def _selected_indices(op: NonMaxSuppression, boxes: Value, scores: Value, limit: Value, *thresholds: Value) -> Value:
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
    result = TensorType(INT64, (_KEPT, 3))
    return standard("NonMaxSuppression", result, boxes, scores, *settings, center_point_box=int(op.is_centered))


@writes(NonMaxSuppression)
def _non_max_suppression(op: NonMaxSuppression, node: Value, *inputs: Value) -> Value:
    selected, room = _selected_indices(op, *inputs), node.shape[0] - 1
    count = standard("Shape", TensorType(INT64, (1,)), selected, end=1)
    padded = Concat(0)(selected, broadcast_to(constant(0, INT64), (room, 3)))
    return Concat(0)(narrow(padded, 0, 0, room), broadcast_to(count, (1, 3)))
