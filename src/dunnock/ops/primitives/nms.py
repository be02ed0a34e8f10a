"""Non-maximum suppression: the greedy choice of boxes that overlap no stronger one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.errors import DunnockError, error
from dunnock.ir.rules import Checker, check_kind, check_same_dtype, invalid, mismatch
from dunnock.ir.types import FLOAT64, INT64, Array, TensorType
from dunnock.ir.values import Primitive, Value, cast, scalar_of, where
from dunnock.ops.primitives.movement import Slice, narrow, pad, reshape
from dunnock.ops.primitives.sources import Iota

IMAGE, CLASS, BOX, SCORE = range(4)
"""The columns of the result."""


@dataclass(frozen=True)
class NonMaxSuppression(Primitive):
    """For each image and class, keeps from the highest score down each box that overlaps no kept one too much.

    `boxes` is [image, box, 4] and `scores` is [image, class, box]. The scalars after them are:
    - how many boxes of a class to keep, which `max_per_class` caps;
    - the intersection over union (IoU) above which a box is removed;
    - optionally, the score that a box must exceed;
    - optionally, the sigma of soft NMS. If it is above 0, each kept box lowers the scores of those that it overlaps.

    Of equal scores the first box wins, and NaN ranks last. A box with no area overlaps none.

    The result has a row of image, class and box for each kept box, in that order of precedence. The last row holds
    their count, and the rows between are unspecified. Soft NMS adds a column for the score, and so gives float64.
    """

    max_per_class: int
    is_centered: bool = False
    """Whether a box is its centre and its size, and not two opposite corners."""
    removes_at_threshold: bool = False
    """Whether an IoU that equals the threshold removes a box too."""

    def places(self, boxes: Dim) -> Dim:
        """The most that one class of one image can keep."""
        return dims.minimum(boxes, self.max_per_class)

    def infer(
        self, check: Checker, boxes: TensorType, scores: TensorType, limit: TensorType, *thresholds: TensorType
    ) -> TensorType:
        check_kind("f", boxes=boxes, scores=scores)
        check_same_dtype(boxes, scores, *thresholds)
        if limit.dtype != INT64 or any(x.rank for x in (limit, *thresholds)):
            raise mismatch("its count must be one int64, and each of its thresholds one number")
        if (boxes.rank, scores.rank) != (3, 3) or any(
            map(check.fails, map(dims.equal, boxes.shape, (scores.shape[0], scores.shape[2], 4)))
        ):
            raise mismatch(f"it needs 4 numbers for each box and a score for each class, but has {boxes} and {scores}")
        images, classes, count = scores.shape
        rows = images * classes * self.places(count) + 1
        return TensorType(FLOAT64, (rows, 4)) if len(thresholds) == 3 else TensorType(INT64, (rows, 3))

    def evaluate(self, boxes: Array, scores: Array, limit: Array, *thresholds: Array) -> Array:
        max_iou, sigmas = thresholds[0], thresholds[2:]
        if not (0 <= max_iou <= 1 and all(sigma >= 0 for sigma in sigmas)):
            raise settings_error()
        images, classes, count = scores.shape
        places = min(count, self.max_per_class)
        rows = []
        with np.errstate(all="ignore"):
            for image, label in np.ndindex(images, classes):
                kept = self._select(self._sides(boxes[image]), scores[image, label], *thresholds)
                for box, score in islice(kept, min(max(int(limit), 0), places)):
                    rows.append((image, label, box, score))
        table = np.zeros((images * classes * places + 1, 4), FLOAT64)
        table[: len(rows)] = np.array(rows).reshape(-1, 4)
        table[-1] = len(rows)
        return table if len(thresholds) == 3 else table[:, :SCORE].astype(INT64)

    def _sides(self, boxes: Array) -> Array:
        """[4, box], with the low corner first."""
        first, second = boxes.T[:2], boxes.T[2:]
        if self.is_centered:
            half = np.maximum(second / 2, 0)
            return np.concatenate([first - half, first + half])
        return np.concatenate([np.minimum(first, second), np.maximum(first, second)])

    def _select(
        self, sides: Array, scores: Array, max_iou: Array, min_score: Array | None = None, sigma: Array | None = None
    ) -> Iterator[tuple[int, Array]]:
        """Each kept box, with its score."""
        left = np.arange(scores.size) if min_score is None else np.flatnonzero(scores > min_score)
        # As in LiteRT, a box waits at its old score, and takes the lowered one only when its turn comes.
        queued, lowered = scores.copy(), scores.copy()
        while left.size:
            best = left[np.argmax(queued[left] == np.fmax.reduce(queued[left]))]
            if sigma is not None and queued[best] != lowered[best]:
                queued[best] = lowered[best]
                continue
            yield best, queued[best]
            left = left[left != best]
            iou = _iou(sides[:, best], sides[:, left])
            stays = ~(iou >= max_iou if self.removes_at_threshold else iou > max_iou)
            if sigma is not None and sigma > 0:
                lowered[left] *= np.exp(-0.5 / sigma * iou * iou)
                stays &= lowered[left] > min_score
            left = left[stays]


def _iou(box: Array, others: Array) -> Array:
    """The first axis of each holds top, left, bottom and right."""
    area, areas = ((sides[2] - sides[0]) * (sides[3] - sides[1]) for sides in (box, others))
    height, width = (np.minimum(box[i + 2], others[i + 2]) - np.maximum(box[i], others[i]) for i in (0, 1))
    shared = np.maximum(height, 0) * np.maximum(width, 0)
    return np.where((area > 0) & (areas > 0), shared / (area + areas - shared), 0)


def settings_error() -> DunnockError:
    return error(
        "its overlap threshold must be from 0 to 1, and any sigma must not be negative",
        "check the inputs that these come from",
    )


def check_iou_threshold(threshold: Value) -> None:
    """For the importers, whose runtimes refuse any other."""
    if (number := scalar_of(threshold)) is not None and not 0 <= number <= 1:
        raise invalid(f"its overlap threshold must be from 0 to 1, but is {number:g}")


def kept_count(table: Value) -> Value:
    """From the result of a `NonMaxSuppression`, as are the functions below."""
    return cast(reshape(narrow(narrow(table, 0, table.shape[0] - 1, 1), 1, 0, 1), ()), INT64)


def kept_rows(table: Value) -> Value:
    """Only the first `kept_count` of them mean anything."""
    return narrow(table, 0, 0, table.shape[0] - 1)


def table_of_kept_rows(rows: Value) -> Value | None:
    """The inverse of `kept_rows`, or None for any other value."""
    is_prefix = isinstance(rows.op, Slice) and rows.op == Slice(0, 0, rows.op.count)
    return rows.inputs[0] if is_prefix and isinstance(rows.inputs[0].op, NonMaxSuppression) else None


def kept_column(table: Value, column: int, length: Dim, fill: int = 0) -> Value:
    """An entry for each kept box, and then `fill` up to `length`."""
    rows = dims.minimum(table.shape[0] - 1, length)
    entries = reshape(narrow(narrow(table, 0, 0, rows), 1, column, 1), [rows])
    entries = where(Iota(rows)() < kept_count(table), entries, fill)
    return entries if length == rows else pad(entries, [0], [length - rows], fill)
