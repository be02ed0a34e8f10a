"""Making, moving and choosing among boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Unpack

import numpy as np

from dunnock.api.builder.call import Stored
from dunnock.api.builder.core import Core
from dunnock.api.builder.rules import as_list
from dunnock.api.builder.tensor import Operand, Result, Tensor
from dunnock.ir.types import FLOAT32, FLOAT64, INT64
from dunnock.ir.values import apply, cast, clip, constant
from dunnock.ops.composites.detection import DetectionPostProcess, split_detections
from dunnock.ops.functions.rearranging import split
from dunnock.ops.primitives.movement import Concat, broadcast_to, reshape, unsqueeze
from dunnock.ops.primitives.nms import BOX, NonMaxSuppression, kept_column
from dunnock.ops.primitives.sources import Iota


class Detection(Core):
    def detection_post_process(
        self,
        encodings: Operand,
        scores: Operand,
        anchors: Operand,
        /,
        *,
        classes: int,
        max_detections: int,
        classes_per_detection: int = 1,
        detections_per_class: int = 100,
        per_class: bool = False,
        score_threshold: float = 0.0,
        iou_threshold: float = 0.5,
        scales: Sequence[float] = (10, 10, 5, 5),
        name: str | None = None,
    ) -> tuple[Tensor, ...]:
        """An SSD's boxes, classes, scores and their count, as TFLite's operator gives them.

        `scores` may start with a background class. Encodings, anchors and `scales` are y, x, height and width.
        """
        with self._call("detection_post_process", {"name": name}) as call:
            if len(divisors := as_list(scales) or []) != 4:
                call.refuse(f"scales must have 4 entries, but is {scales!r}")
            op = DetectionPostProcess(
                class_count=call.integer("classes", classes, 1),
                max_detections=call.integer("max_detections", max_detections, 1),
                classes_per_detection=call.integer("classes_per_detection", classes_per_detection, 1),
                detections_per_class=call.integer("detections_per_class", detections_per_class, 1),
                suppresses_by_class=call.flag("per_class", per_class),
                score_threshold=call.number("score_threshold", score_threshold),
                iou_threshold=call.number("iou_threshold", iou_threshold),
                scales=tuple(call.number("each scale", scale) for scale in divisors),
            )
            operands = {"encodings": encodings, "scores": scores, "anchors": anchors}
            table = op(*(call.floating(given, role) for role, given in operands.items()))
            return call.give(*map(Stored, split_detections(table)))

    def non_max_suppression(
        self,
        boxes: Operand,
        scores: Operand,
        count: int,
        /,
        *,
        iou_threshold: float = 0.5,
        score_threshold: float | None = None,
        **result: Unpack[Result],
    ) -> Tensor:
        """The positions of up to `count` boxes that overlap no stronger one, and then -1. Low corners come first."""
        with self._call("non_max_suppression", result) as call:
            corners, strengths = call.floating(boxes, "boxes", rank=2), call.floating(scores, "scores", rank=1)
            corners = call.shaped(corners, (*strengths.shape, 4), "boxes")
            limits = [min(call.number("iou_threshold", iou_threshold, 0), 1)]
            limits += [] if score_threshold is None else [call.number("score_threshold", score_threshold)]
            most = call.integer("count", count, 1)
            dtype = FLOAT64 if FLOAT64 in (corners.dtype, strengths.dtype) else FLOAT32
            low, high = split(cast(corners, dtype), 1, [2, 2])
            table = NonMaxSuppression(most)(
                unsqueeze(Concat(1)(low, apply("maximum", low, high)), [0]),  # A box that is inside out has no area.
                unsqueeze(cast(strengths, dtype), [0, 1]),
                constant(most, INT64),
                *(cast(constant(limit, FLOAT32), dtype) for limit in limits),
            )
            return call.give(call.positions(kept_column(table, BOX, most, fill=-1)))[0]

    def decode_boxes(
        self,
        boxes: Operand,
        deltas: Operand,
        /,
        *,
        weights: Sequence[float] = (1, 1, 1, 1),
        image_size: Sequence[int] | None = None,
        most_log_scale: float = math.log(1000 / 16),
        **result: Unpack[Result],
    ) -> Tensor:
        """Moves boxes [n, 4] of left, top, right and bottom pixels by deltas [n, 4 * classes], as Faster R-CNN does.

        A delta, divided by `weights`, is the shift in x and y and the log of the growth in width and height. The
        results are kept inside `image_size`, a height and a width.
        """
        with self._call("decode_boxes", result) as call:
            moves = call.floating(deltas, "deltas", rank=2)
            count, classes = moves.shape[0], moves.shape[1] // 4
            corners = call.shaped(call.parameter(boxes, "boxes", moves, rank=2), (count, 4), "boxes")
            if len(divisors := [call.number("each weight", n) for n in as_list(weights) or []]) != 4:
                call.refuse(f"weights must have 4 entries, but is {weights!r}", spoils_shapes=True)
            shift, growth = split(reshape(moves, (count, classes, 4)) / constant(divisors, moves.dtype), 2, [2, 2])
            low, high = split(unsqueeze(corners, [1]), 2, [2, 2])
            sides = high - low + 1
            centres = low + sides * (shift + 0.5)
            halves = apply("exp", apply("minimum", growth, call.number("most_log_scale", most_log_scale))) * sides / 2
            moved = Concat(2)(centres - halves, centres + halves)
            if image_size is not None:
                moved = clip(
                    moved, 0, constant(call.integers("image_size", image_size, 2, 1)[::-1] * 2, moves.dtype) - 1
                )
            return call.finish(reshape(moved, moves.shape))

    def prior_boxes(
        self,
        grid: Sequence[int | str],
        sizes: Sequence[Sequence[float]],
        /,
        *,
        offset: float = 0.5,
        name: str | None = None,
    ) -> Tensor:
        """An SSD's anchors [rows, columns, size, 4], as left, top, right and bottom in shares of the image.

        Each cell of `grid` gets a box of each width and height in `sizes`, centred `offset` into it.
        """
        with self._call("prior_boxes", {"name": name}) as call:
            rows, columns = call.shape("grid", grid, 1, 2)
            pairs = [[call.number("each size", n, 0) for n in as_list(pair) or []] for pair in as_list(sizes) or []]
            if {len(pair) for pair in pairs} != {2}:
                call.refuse(f"sizes must be pairs of a width and a height, but is {sizes!r}", spoils_shapes=True)
            x, y = ((cast(Iota(n)(), FLOAT32) + call.number("offset", offset)) / n for n in (columns, rows))
            planes = reshape(x, (1, columns, 1, 1)), reshape(y, (rows, 1, 1, 1))
            centres = Concat(3)(*(broadcast_to(plane, (rows, columns, 1, 1)) for plane in planes))
            halves = constant(np.array(pairs) / 2, FLOAT32)
            return call.finish(Concat(3)(centres - halves, centres + halves))
