"""Choosing among a detector's boxes."""

from __future__ import annotations

import struct
from typing import Any

from flatbuffers import flexbuffers

from dunnock.formats.tflite.converters.registry import CUSTOMS, converts
from dunnock.formats.tflite.node import Node
from dunnock.ir import dims
from dunnock.ir.rules import invalid, mismatch
from dunnock.ir.types import FLOAT32, INT32, INT64
from dunnock.ir.values import Value, as_value, cast, scalar_of
from dunnock.ops.composites.detection import DetectionPostProcess, split_detections
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import pad, reshape, unsqueeze
from dunnock.ops.primitives.nms import BOX, SCORE, NonMaxSuppression, check_iou_threshold, kept_column, kept_count


@converts("TFLite_Detection_PostProcess", table=CUSTOMS)
def _detection_post_process(node: Node) -> list[Value]:
    def option(name: str, default: float | None = None) -> Any:
        try:
            return options[name].Value + 0
        except KeyError:
            if default is None:
                raise invalid(f"its option {name!r} is required, but missing") from None
            return default

    try:
        options = flexbuffers.GetRoot(node.custom_options).AsMap
        op = DetectionPostProcess(
            class_count=int(option("num_classes")),
            max_detections=int(option("max_detections")),
            classes_per_detection=int(option("max_classes_per_detection")),
            detections_per_class=int(option("detections_per_class", 100)),
            suppresses_by_class=bool(option("use_regular_nms", False)),
            score_threshold=float(option("nms_score_threshold")),
            iou_threshold=float(option("nms_iou_threshold")),
            scales=tuple(float(option(f"{name}_scale")) for name in "yxhw"),
        )
    except (struct.error, ValueError, TypeError, LookupError, OverflowError, AssertionError, RecursionError):
        raise invalid("its options are damaged") from None
    return split_detections(op(node.floating(0), node.floating(1), node.floating(2)))


@converts("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _non_max_suppression(node: Node) -> list[Value]:
    (count,) = node.extents(2, "max_output_size", 1)
    if dims.at_least(count, 0) == 0:
        raise invalid(f"its max_output_size must not be negative, but is {count}")
    gives_scores = node.operator.endswith("5")
    boxes, scores = node.stored(0), node.stored(1)
    settings = [node.stored(index) for index in ((3, 4, 5) if gives_scores else (3, 4))]
    if (boxes.dtype, boxes.rank, scores.rank) != (FLOAT32, 2, 1) or any(x.type.size != 1 for x in settings):
        found = f"{boxes.type}, {scores.type}"
        raise mismatch(f"it needs float32 boxes, a score for each, and scalar thresholds, but has {found}")
    check_iou_threshold(settings[0])
    if gives_scores and (sigma := scalar_of(settings[2])) is not None and not sigma >= 0:
        raise invalid(f"its sigma must not be negative, but is {sigma:g}")
    is_soft = gives_scores and sigma != 0
    most = count if isinstance(count, int) else dims.LARGEST_SYMBOL
    table = NonMaxSuppression(most, removes_at_threshold=True)(
        unsqueeze(boxes, [0]),
        unsqueeze(scores, [0, 1]),
        as_value(count, INT64),
        *(reshape(setting, ()) for setting in settings[: 3 if is_soft else 2]),
    )
    results = [cast(kept_column(table, BOX, count), INT32)]
    if is_soft:
        results.append(cast(kept_column(table, SCORE, count), FLOAT32))
    elif gives_scores:  # Unused places take a last score of 0.
        results.append(Take(0)(pad(scores, [0], [1]), kept_column(table, BOX, count, fill=-1)))
    return [*results, cast(kept_count(table), INT32)]
