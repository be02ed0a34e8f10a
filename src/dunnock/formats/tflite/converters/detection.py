"""The custom operator that ends SSD detectors."""

from __future__ import annotations

import struct
from typing import Any

from flatbuffers import flexbuffers

from dunnock.formats.tflite.converters.registry import CUSTOMS, converts
from dunnock.formats.tflite.node import Node
from dunnock.ir.graph import Value
from dunnock.ops.base import invalid
from dunnock.ops.detection import DetectionPostProcess, split_detections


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
