"""From an SSD's raw predictions to a short list of boxes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir import dims
from dunnock.ir.rules import Checker, invalid, mismatch
from dunnock.ir.types import FLOAT32, FLOAT64, Array, TensorType
from dunnock.ir.values import Primitive, Value
from dunnock.ops.primitives.movement import narrow, reshape
from dunnock.ops.primitives.nms import overlaps

_CLASS, _SCORE, _COUNT, _COLUMNS = 4, 5, 6, 7
_MOST_ROWS = 1 << 24


@dataclass(frozen=True, kw_only=True)
class DetectionPostProcess(Primitive):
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

    def evaluate(self, encodings: Array, scores: Array, anchors: Array) -> Array:
        scores = scores[0, :, -self.class_count :]
        with np.errstate(all="ignore"):
            boxes = self._decode(encodings[0, :, :4].astype(FLOAT64), anchors.astype(FLOAT64))
            places, classes, count = (self._by_class if self.suppresses_by_class else self._by_anchor)(boxes, scores)
        result = np.zeros((1, self.max_detections * self.classes_per_detection, _COLUMNS), FLOAT32)
        result[0, : places.size, :_COUNT] = np.column_stack([boxes[places], classes, scores[places, classes]])
        result[..., _COUNT] = count
        return result

    def _decode(self, encodings: Array, anchors: Array) -> Array:
        encodings = encodings / np.array(self.scales, FLOAT32)
        centers = (encodings[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(FLOAT32)
        halves = (0.5 * np.exp(encodings[:, 2:]) * anchors[:, 2:]).astype(FLOAT32)
        return np.concatenate([centers - halves, centers + halves], 1)

    def _by_anchor(self, boxes: Array, scores: Array) -> tuple[Array, Array, int]:
        kept = self._suppress(boxes, scores.max(1), self.max_detections)
        classes = np.argsort(-scores[kept], 1, kind="stable")[:, : self.classes_per_detection]
        return np.repeat(kept, classes.shape[1]), classes.ravel(), kept.size

    def _by_class(self, boxes: Array, scores: Array) -> tuple[Array, Array, int]:
        most = min(self.detections_per_class, self.max_detections)
        kept = [self._suppress(boxes, column, most) for column in scores.T]
        places, classes = np.concatenate(kept), np.repeat(np.arange(len(kept)), [part.size for part in kept])
        best = np.argsort(-scores[places, classes], kind="stable")[: self.max_detections]
        return places[best], classes[best], best.size

    def _suppress(self, boxes: Array, scores: Array, most: int) -> Array:
        left = np.flatnonzero(scores >= np.float32(self.score_threshold))
        left = left[np.argsort(-scores[left], kind="stable")]
        sides = np.ascontiguousarray(boxes[left].T)
        is_alive = np.ones(left.size, bool)
        kept: list[int] = []
        while len(kept) < most and is_alive.any():
            kept.append(best := int(is_alive.argmax()))
            is_alive &= ~(overlaps(sides[:, best], sides) > np.float32(self.iou_threshold))
            is_alive[best] = False
        return left[kept]


def split_detections(table: Value) -> list[Value]:
    """The boxes, classes, scores and count in the result of a `DetectionPostProcess`."""
    classes, scores, counts = (reshape(narrow(table, 2, i, 1), table.shape[:2]) for i in (_CLASS, _SCORE, _COUNT))
    return [narrow(table, 2, 0, _CLASS), classes, scores, reshape(narrow(counts, 1, 0, 1), (1,))]
