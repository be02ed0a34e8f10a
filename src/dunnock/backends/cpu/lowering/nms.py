"""Lowers non-maximum suppression."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.backends.cpu.kernels.nms import NmsKernel, NmsPackKernel
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.lowering.views import View
from dunnock.ir.types import INT64, TensorType
from dunnock.ops.primitives.nms import NonMaxSuppression


def lower_nms(steps: Steps, op: NonMaxSuppression, inputs: Sequence[View], result: View) -> None:
    """Threads fill a part of the result for each image and class, and one thread then closes the gaps."""
    boxes, scores, limit, *thresholds = inputs
    images, classes, length = scores.shape
    scores = steps.with_adjacent_columns(scores)
    groups, places = images * classes, op.places(length)
    counts = steps.allocate(TensorType(INT64, (groups,)))

    operands = Operands(in_lockstep=[0])
    selecting = NmsKernel(
        result=operands.access(result, 1),
        counts=operands.slot(counts),
        boxes=operands.access(boxes.narrow(1, 0, 1), 2),
        box_stride=boxes.strides[1],
        scores=operands.access(scores, 2),
        limit=operands.slot(limit),
        thresholds=tuple(map(operands.slot, thresholds)),
        images=images,
        classes=classes,
        length=length,
        places=places,
        is_centered=op.is_centered,
        removes_at_threshold=op.removes_at_threshold,
        lanes=steps.unit.lanes,
    )
    steps.add(selecting, operands, elements=groups)

    columns = result.shape[1]
    assert isinstance(columns, int)
    operands = Operands(in_lockstep=[0])
    packing = NmsPackKernel(operands.access(result, 1), operands.slot(counts), groups, places, columns)
    steps.add(packing, operands)
