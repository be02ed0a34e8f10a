"""Greedy suppression of boxes that overlap a stronger one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.rules import Checker, check_extents, check_kind, invalid, mismatch
from dunnock.ir.types import FLOAT32, FLOAT64, INT64, Array, TensorType
from dunnock.ir.values import Primitive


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


@dataclass(frozen=True)
class SuppressOverlaps(Primitive):
    """Non-maximum suppression, to `count` rows of a box's position and its score. Unused rows have the position -1.

    The inputs are boxes [n, 4] as two opposite corners, scores [n], and three scalars: the overlap that removes a box,
    the score that a box must pass, and a sigma which, if above 0, lowers the scores of boxes that overlap less.
    """

    count: int

    def infer(self, check: Checker, boxes: TensorType, scores: TensorType, *settings: TensorType) -> TensorType:
        check_extents(check, (self.count,))
        if (
            {x.dtype for x in (boxes, scores, *settings)} != {FLOAT32}
            or (boxes.shape[1:], scores.rank, *(x.size for x in settings)) != ((4,), 1, 1, 1, 1)
            or check.fails(dims.equal(boxes.shape[0], scores.shape[0]))
        ):
            raise mismatch(
                f"it needs float32 boxes, a score for each, and scalar thresholds, but has {boxes}, {scores}"
            )
        return TensorType(FLOAT64, (self.count, 2))

    def evaluate(self, boxes: Array, scores: Array, *settings: Array) -> Array:
        most_overlap, least_score, sigma = (x.reshape(()) for x in settings)
        if not (0 <= most_overlap <= 1 and sigma >= 0):
            raise invalid(
                f"its overlap threshold must be from 0 to 1 and its sigma not negative: {most_overlap}, {sigma}"
            )
        corners = boxes.T.reshape(2, 2, -1)
        sides = np.concatenate([corners.min(0), corners.max(0)])
        result = np.tile(np.array([-1, 0], FLOAT64), (self.count, 1))
        with np.errstate(all="ignore"):
            is_alive = scores > least_score
            for row in result:
                if not is_alive.any():
                    break
                best = np.where(is_alive, scores, -np.inf).argmax()
                row[:], overlap = (best, scores[best]), overlaps(sides[:, best], sides)
                if sigma > 0:
                    scores = scores * np.exp(-0.5 / sigma * overlap * overlap)
                is_alive &= (overlap < most_overlap) & (scores > least_score)
                is_alive[best] = False
        return result


def overlaps(box: Array, others: Array) -> Array:
    """Intersection over union. The first axis of each holds top, left, bottom and right. An empty box overlaps none."""
    area, areas = ((sides[2] - sides[0]) * (sides[3] - sides[1]) for sides in (box, others))
    height, width = (np.minimum(box[i + 2], others[i + 2]) - np.maximum(box[i], others[i]) for i in (0, 1))
    shared = np.maximum(height, 0) * np.maximum(width, 0)
    return np.where((area > 0) & (areas > 0), shared / (area + areas - shared), 0)
