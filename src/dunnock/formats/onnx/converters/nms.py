"""Non-maximum suppression."""

from __future__ import annotations

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.rules import check_kind, invalid
from dunnock.ir.types import INT64
from dunnock.ir.values import Value, cast, constant, scalar_of
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.nms import NonMaxSuppression, check_iou_threshold, kept_count, kept_rows


def _setting(node: Node, index: int, role: str, kinds: str) -> Value | None:
    if (given := node.optional(index)) is None:
        return None
    check_kind(kinds, **{f"its {role}": given.type})
    if dims.equal(given.type.size, 1) == 0:
        raise invalid(f"its {role} must be one number, but is {given.type}")
    return given


@converts("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Value:
    boxes = widened(node.floating(0, min_rank=3))
    scores = node.floating(1, min_rank=3)
    limit = _setting(node, 2, "max_output_boxes_per_class", "i") or constant(0, INT64)
    max_iou = _setting(node, 3, "iou_threshold", "f") or constant(0, boxes.dtype)
    min_score = _setting(node, 4, "score_threshold", "f")
    check_iou_threshold(max_iou)
    # A limit that only a run gives may keep every box.
    most = dims.LARGEST_SYMBOL if scalar_of(limit) is None else min(max(scalar_of(limit), 0), dims.LARGEST_SYMBOL)
    thresholds = [cast(threshold, boxes.dtype) for threshold in (max_iou, min_score) if threshold is not None]
    op = NonMaxSuppression(most, is_centered=node.flag("center_point_box"))
    table = op(boxes, cast(scores, boxes.dtype), *(reshape(x, ()) for x in (cast(limit, INT64), *thresholds)))
    (selected,) = node.sizes.truncate(kept_count(table), (kept_rows(table), 0))
    return selected
