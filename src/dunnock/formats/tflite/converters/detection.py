"""Choosing among a detector's boxes."""

from __future__ import annotations

import struct
from typing import Any

from flatbuffers import flexbuffers

from dunnock.formats.tflite.converters.registry import CUSTOMS, converts
from dunnock.formats.tflite.node import Node
from dunnock.ir.rules import invalid
from dunnock.ir.types import FLOAT32, INT32
from dunnock.ir.values import Value, apply, cast, constant
from dunnock.ops.host.detection import DetectionPostProcess, split_detections
from dunnock.ops.primitives.movement import narrow, reshape
from dunnock.ops.primitives.nms import SuppressOverlaps
from dunnock.ops.primitives.reduction import reduce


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
    (count,), is_soft = node.fixed(2, "max_output_size", 1), node.operator.endswith("5")
    sigma = node.stored(5) if is_soft else constant(0, FLOAT32)
    table = SuppressOverlaps(count)(*map(node.stored, (0, 1, 3, 4)), sigma)
    places, scores = (reshape(narrow(table, 1, column, 1), [count]) for column in (0, 1))
    places = cast(places, INT32)
    found = reshape(reduce("add", cast(places > -1, INT32), [0]), ())
    return [apply("maximum", places, 0), *([cast(scores, FLOAT32)] if is_soft else []), found]
