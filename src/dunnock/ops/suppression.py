"""Greedy suppression of boxes that overlap a stronger one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir.graph import Checker
from dunnock.ir.types import INT64, Array, TensorType
from dunnock.ops.base import Primitive, check_kind
from dunnock.ops.detection import overlaps


@dataclass(frozen=True)
class Suppress(Primitive):
    """Keeps, of the boxes that `order` lists, each that overlaps no earlier kept one by more than `threshold`.

    `boxes` is [image, box, 4], with the low corner first, and `order` is [image, class, place], where -1 lists no box.
    The result is `order` with -1 for each box that is dropped, or that would be more than the `most` for its class.
    """

    def infer(
        self, check: Checker, boxes: TensorType, order: TensorType, most: TensorType, threshold: TensorType
    ) -> TensorType:
        check_kind("f", boxes=boxes, threshold=threshold)
        check_kind("i", count=most)
        return order

    def evaluate(self, boxes: Array, order: Array, most: Array, threshold: Array) -> Array:
        result = np.full(order.shape, -1, INT64)
        for row in np.ndindex(order.shape[:2]):
            left = np.flatnonzero(order[row] >= 0)
            sides = boxes[row[0], order[row][left]].T
            for _ in range(int(most)):
                if not left.size:
                    break
                result[row][left[0]] = order[row][left[0]]
                with np.errstate(all="ignore"):
                    stays = ~(overlaps(sides[:, 0], sides[:, 1:]) > threshold)
                left, sides = left[1:][stays], sides[:, 1:][:, stays]
        return result
