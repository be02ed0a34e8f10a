"""From an SSD's raw predictions to a short list of boxes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir import dims
from dunnock.ir.rules import Checker, invalid, mismatch
from dunnock.ir.types import FLOAT32, FLOAT64, INT64, TensorType
from dunnock.ir.values import Composite, Value, apply, cast, constant, where
from dunnock.ops.functions.gathering import take_along, take_points
from dunnock.ops.functions.rearranging import split
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Concat, along, broadcast_to, narrow, pad, reshape, transpose, unsqueeze
from dunnock.ops.primitives.nms import BOX, CLASS, NonMaxSuppression, kept_column, kept_count
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.primitives.sorting import ArgSort
from dunnock.ops.primitives.sources import Iota

_Choice = tuple[Value, Value, Value, Value]
"""The anchor, the class and the score of each row, and the number of detections."""

_CLASS, _SCORE, _COUNT, _COLUMNS = 4, 5, 6, 7
_MOST_ROWS = 1 << 24


@dataclass(frozen=True, kw_only=True)
class DetectionPostProcess(Composite):
    """Decode boxes against anchors, and keep the strongest that do not overlap.

    The inputs are encodings [1, anchors, 4 or more], scores [1, anchors, classes] with an optional background class
    first, and anchors [anchors, 4] as y, x, height, width. Each row of the result is top, left, bottom, right, class,
    score, and the number of detections. `scales` divide the encodings.
    """

    class_count: int
    max_detections: int
    classes_per_detection: int
    detections_per_class: int
    suppresses_by_class: bool
    score_threshold: float
    iou_threshold: float
    scales: tuple[float, ...]

    def infer(self, check: Checker, encodings: TensorType, scores: TensorType, anchors: TensorType) -> TensorType:
        rows = self.max_detections * self.classes_per_detection
        counts = self.class_count, self.max_detections, self.classes_per_detection, self.detections_per_class
        if min(counts) < 1 or rows > _MOST_ROWS or not 0 < self.iou_threshold <= 1:
            raise invalid("its counts must be positive, and its overlap threshold above 0 and at most 1")
        operands = encodings, scores, anchors
        if [(x.dtype, x.rank) for x in operands] != [(FLOAT32, 3), (FLOAT32, 3), (FLOAT32, 2)] or any(
            map(check.fails, self._conditions(*(x.shape for x in operands)))
        ):
            listed = ", ".join(map(str, operands))
            raise mismatch(f"{listed} are not one image's boxes, scores for {self.class_count} classes, and anchors")
        return TensorType(FLOAT32, (1, rows, _COLUMNS))

    def _conditions(self, encodings: dims.Shape, scores: dims.Shape, anchors: dims.Shape) -> list[dims.Dim]:
        return [
            *map(dims.equal, (*encodings[:2], *scores[:2], anchors[1]), (1, anchors[0], 1, anchors[0], 4)),
            dims.at_least(encodings[2], 4),
            dims.at_least(scores[2], self.class_count) * dims.at_least(self.class_count + 1, scores[2]),
        ]

    def decompose(self, encodings: Value, scores: Value, anchors: Value) -> Value:
        count = anchors.shape[0]
        boxes = self._decode(reshape(narrow(encodings, 2, 0, 4), (count, 4)), anchors)
        scores = narrow(scores, 2, scores.shape[2] - self.class_count, self.class_count)
        scores = reshape(scores, (count, self.class_count))
        rows = self.max_detections * self.classes_per_detection
        if count == 0:
            return broadcast_to(constant(0, FLOAT32), (1, rows, _COLUMNS))
        choose = self._by_class if self.suppresses_by_class else self._by_anchor
        places, classes, strengths, found = choose(boxes, scores)
        detections = Concat(1)(Take(0)(boxes, places), along(cast(classes, FLOAT32), 0, 2), along(strengths, 0, 2))
        length = places.shape[0]
        rows_each = 1 if self.suppresses_by_class else min(self.classes_per_detection, self.class_count)
        detections = where(along(Iota(length)(), 0, 2) < found * rows_each, detections, 0)
        table = Concat(1)(pad(detections, (0, 0), (rows - length, 0)), broadcast_to(cast(found, FLOAT32), (rows, 1)))
        return unsqueeze(table, [0])

    def _decode(self, encodings: Value, anchors: Value) -> Value:
        """[anchor, 4]. As in LiteRT, centres and sizes are worked out in float64 and then rounded."""
        scales = constant(np.array(self.scales, FLOAT32)[:, None], FLOAT64)
        # With the anchors last, a kernel's vectors run along them.
        shifts, growths = split(cast(transpose(encodings, (1, 0)), FLOAT64) / scales, 0, [2, 2])
        middles, sizes = split(cast(transpose(anchors, (1, 0)), FLOAT64), 0, [2, 2])
        centers = cast(shifts * sizes + middles, FLOAT32)
        halves = cast(apply("exp", growths) * 0.5 * sizes, FLOAT32)
        return transpose(Concat(0)(centers - halves, centers + halves), (1, 0))

    def _by_anchor(self, boxes: Value, scores: Value) -> _Choice:
        """The fast form: an anchor competes with its best score, and is then listed with its best classes."""
        table = self._suppress(boxes, reduce("maximum", scores, [1]), self.max_detections)
        places = kept_column(table, BOX, table.shape[0] - 1)
        own = Take(0)(scores, places)
        classes = narrow(ArgSort(1, descending=True)(own), 1, 0, min(self.classes_per_detection, self.class_count))
        columns = broadcast_to(along(places, 0, 2), classes.shape), classes, take_along(own, classes, 1)
        places, classes, strengths = (reshape(column, [classes.type.size]) for column in columns)
        return places, classes, strengths, kept_count(table)

    def _by_class(self, boxes: Value, scores: Value) -> _Choice:
        """The regular form: each class is suppressed by itself, and the strongest of all survivors are listed."""
        table = self._suppress(boxes, scores, min(self.detections_per_class, self.max_detections))
        rows, found = table.shape[0] - 1, kept_count(table)
        places, classes = (kept_column(table, column, rows) for column in (BOX, CLASS))
        strengths = where(Iota(rows)() < found, take_points(scores, [places, classes]), -np.inf)
        best = narrow(ArgSort(0, descending=True)(strengths), 0, 0, dims.minimum(rows, self.max_detections))
        places, classes, strengths = (Take(0)(column, best) for column in (places, classes, strengths))
        return places, classes, strengths, apply("minimum", found, self.max_detections)

    def _suppress(self, boxes: Value, scores: Value, most: int) -> Value:
        # Here a score that equals the threshold counts, so the one to exceed is the float just below.
        min_score = np.nextafter(np.float32(self.score_threshold), np.float32(-np.inf))
        settings = constant(most, INT64), constant(self.iou_threshold, FLOAT32), constant(min_score)
        return NonMaxSuppression(most)(unsqueeze(boxes, [0]), unsqueeze(transpose(scores, (1, 0)), [0]), *settings)


def split_detections(table: Value) -> list[Value]:
    """The boxes, classes, scores and count in the result of a `DetectionPostProcess`."""
    classes, scores, counts = (reshape(narrow(table, 2, i, 1), table.shape[:2]) for i in (_CLASS, _SCORE, _COUNT))
    return [narrow(table, 2, 0, _CLASS), classes, scores, reshape(narrow(counts, 1, 0, 1), (1,))]
