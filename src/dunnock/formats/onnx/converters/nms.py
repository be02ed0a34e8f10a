"""Non-maximum suppression."""

from __future__ import annotations

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.values import Value, apply, constant
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.selection import coordinates_at, count_true, true_positions
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Concat, along, narrow, reshape, transpose
from dunnock.ops.primitives.nms import Suppress


def _corners(node: Node, boxes: Value) -> Value:
    """With the low corner first."""
    first, second = narrow(boxes, 2, 0, 2), narrow(boxes, 2, 2, 2)
    if node.flag("center_point_box"):
        return Concat(2)(first - second / 2, first + second / 2)
    return Concat(2)(apply("minimum", first, second), apply("maximum", first, second))


@converts("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Value:
    boxes, scores = node.floating(0, min_rank=3), node.floating(1, min_rank=3)
    scores = expect_shape(scores, scores.shape[:3], "scores")
    boxes = expect_shape(boxes, (scores.shape[0], scores.shape[2], 4), "boxes")
    most = 0 if node.optional(2) is None else node.scalar(2, "max_output_boxes_per_class", "i", fixed=True)
    overlap, least = (None if given is None else reshape(given, ()) for given in map(node.optional, (3, 4)))
    thresholds = [overlap or constant(0, boxes.dtype), *([] if least is None else [least])]
    kept = Suppress(dims.minimum(scores.shape[2], max(most, 0)))(_corners(node, boxes), scores, *thresholds)
    flags = reshape(kept, [kept.type.size]) > -1
    places = true_positions(flags)
    table = Concat(0)(
        narrow(coordinates_at(places, kept), 0, 0, 2), along(Take(0)(reshape(kept, [kept.type.size]), places), 1, 2)
    )
    (selected,) = node.truncate(count_true(flags), (transpose(table, (1, 0)), 0))
    return selected
