"""Lowers reductions, softmax and normalisation."""

from __future__ import annotations

from dunnock.backends.cpu.kernels.reduction import ReduceKernel, SoftmaxKernel, StandardizeKernel
from dunnock.backends.cpu.lowering.steps import Operands, Sink, Steps, matrix_shape
from dunnock.backends.cpu.lowering.views import View
from dunnock.ir.types import FLOAT32
from dunnock.ops.normalization import Softmax, Standardize
from dunnock.ops.reduction import Reduce


def lower_reduce(steps: Steps, op: Reduce, x: View, sink: Sink) -> None:
    rank = len(x.shape)
    kept = x
    for axis in op.axes:
        kept = kept.narrow(axis, 0, 1)
    # The axis whose elements are adjacent goes last, as the one that vectors run along.
    order = sorted(op.axes, key=lambda axis: x.strides[axis] == 1)
    reduced = x.transpose(order).axes()
    last = max((axis for axis in range(rank) if kept.shape[axis] != 1), default=rank)
    split = rank if reduced.strides[-1:] == (1,) else last
    operands = Operands()
    rows, columns = matrix_shape(kept.shape, split)
    source = operands.access(kept, split)
    kernel = ReduceKernel(op.function, source, rows, columns, reduced, steps.unit.lanes, operands.output(sink, split))
    steps.add(kernel, operands)


def lower_rows(steps: Steps, op: Softmax | Standardize, x: View, whole_sink: Sink) -> None:
    split = op.axis if isinstance(op, Softmax) else op.axes[0]
    if x.axes(split).strides not in ((), (1,)):
        x = steps.dense(x)
    with steps.as_matrix(whole_sink, split, FLOAT32) as sink:
        operands = Operands()
        fields = (operands.access(x, split), *matrix_shape(x.shape, split), operands.output(sink, split))
        operands.in_lockstep.append(fields[0].slot)
        steps.add(
            SoftmaxKernel(*fields) if isinstance(op, Softmax) else StandardizeKernel(*fields, op.epsilon), operands
        )
