"""Non-maximum suppression, and the detection post-process round it."""

from __future__ import annotations

from functools import partial

import numpy as np

from dunnock.ir.types import FLOAT32, INT64
from dunnock.ir.values import Value, constant
from dunnock.ops.composites.detection import DetectionPostProcess
from dunnock.ops.primitives.movement import transpose
from dunnock.ops.primitives.nms import NonMaxSuppression, kept_column, kept_count
from dunnock.plugin.cases.harness import Cases, case, fixed, given

# Few distinct values, so that scores tie, overlaps equal the threshold, and some boxes have no area.
_SIDES = range(7)
_SCORES = [-0.5, -0.0, 0, 0.25, 0.5, 0.75, 1]
_ODD = [np.nan, np.inf, -np.inf]
_SIZES = [{"n": n, "b": 2} for n in (0, 1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 150)] + [{"n": 5, "b": 0}]


def _kept(op: NonMaxSuppression, *inputs: Value) -> list[Value]:
    """Without the rows that are unspecified."""
    table = op(*inputs)
    rows, columns = table.shape
    assert isinstance(columns, int)
    return [kept_count(table), *(kept_column(table, column, rows - 1) for column in range(columns))]


def _with_settings(op: NonMaxSuppression, thresholds: tuple[float, ...], boxes: Value, scores: Value) -> list[Value]:
    settings = (constant(threshold, FLOAT32) for threshold in thresholds)
    return _kept(op, boxes, scores, constant(op.max_per_class, INT64), *settings)


def _suppression() -> Cases:
    boxes, scores = given("b", "n", 4, values=_SIDES), given("b", 3, "n", values=_SCORES)
    for name, op, thresholds in (
        ("ties", NonMaxSuppression(1000), (0.5, 0)),
        ("few", NonMaxSuppression(3), (0.25,)),
        ("centred", NonMaxSuppression(20, is_centered=True), (0.25, -1)),
        ("at-threshold", NonMaxSuppression(40, removes_at_threshold=True), (0.5, 0.25)),
    ):
        yield f"nms-{name}", case(partial(_with_settings, op, thresholds), boxes, scores, sizes=_SIZES)
    odd = given(1, 70, 4, values=[*_SIDES, *_SIDES, *_ODD]), given(1, 2, 70, values=[*_SCORES, *_ODD])
    yield "nms-not-finite", case(partial(_with_settings, NonMaxSuppression(70), (0.25,)), *odd)
    soft = partial(_with_settings, NonMaxSuppression(30, removes_at_threshold=True), (0.7, -0.3, 0.5))
    yield "nms-soft", case(soft, given("b", "n", 4), given("b", 2, "n"), sizes=_SIZES)

    def transposed(boxes: Value, scores: Value, *settings: Value) -> list[Value]:
        return _kept(NonMaxSuppression(9), transpose(boxes, (0, 2, 1)), transpose(scores, (0, 2, 1)), *settings)

    settings = given(dtype=np.int64, values=[-1, 0, 2, 5, 2**63 - 1]), given(values=[0, 0.3, 1]), given()
    operands = given("b", 4, "n"), given("b", "n", 3), *settings
    yield "nms-transposed-with-settings-as-inputs", case(transposed, *operands, sizes=_SIZES)


def _post_process() -> Cases:
    operands = given(1, 37, 4), given(1, 37, 4, values=_SCORES), fixed(37, 4, values=[0.25, 0.5, 0.75])
    for name, by_class in (("fast", False), ("regular", True)):
        op = DetectionPostProcess(
            class_count=3,
            max_detections=20,
            classes_per_detection=2,
            detections_per_class=5,
            suppresses_by_class=by_class,
            score_threshold=0.5,
            iou_threshold=0.3,
            scales=(10, 9, 5, 4),
        )
        yield f"nms-detections-{name}", case(op, *operands)


FAMILIES = (_suppression, _post_process)
