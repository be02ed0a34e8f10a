"""Greedy suppression of boxes that overlap a stronger one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.graph import Checker
from dunnock.ir.types import INT64, Array, TensorType
from dunnock.ops.base import Primitive, check_kind
from dunnock.ops.detection import overlaps


@dataclass(frozen=True)
class Suppress(Primitive):
    """Keeps, from the highest score down, each box that overlaps no kept one by more than `most_overlap`.

    `boxes` is [image, box, 4], with the low corner first, and `scores` is [image, class, box]. Only scores above
    `least_score` count, if that is given. The result is [image, class, place]: the kept boxes, and then -1.
    """

    places: Dim

    def infer(self, check: Checker, boxes: TensorType, scores: TensorType, *thresholds: TensorType) -> TensorType:
        for operand in (boxes, scores, *thresholds):
            check_kind("f", **{"each of its boxes, scores and thresholds": operand})
        return TensorType(INT64, (*scores.shape[:2], self.places))

    def evaluate(self, boxes: Array, scores: Array, most_overlap: Array, least_score: Array | None = None) -> Array:
        result = np.full((*scores.shape[:2], dims.Sizes({})(self.places)), -1, INT64)
        for row in np.ndindex(scores.shape[:2]):
            left = np.arange(scores.shape[2]) if least_score is None else np.flatnonzero(scores[row] > least_score)
            left = left[np.argsort(-scores[row][left], kind="stable")]
            sides = boxes[row[0], left].T
            for place in range(result.shape[2]):
                if not left.size:
                    break
                result[row][place] = left[0]
                with np.errstate(all="ignore"):
                    stays = ~(overlaps(sides[:, 0], sides[:, 1:]) > most_overlap)
                left, sides = left[1:][stays], sides[:, 1:][:, stays]
        return result
