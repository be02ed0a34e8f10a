"""Lowers reductions, softmax and normalisation."""

from __future__ import annotations

from dataclasses import replace

from dunnock.backends.cpu.kernels.reduction import Reduced, ReduceKernel, SoftmaxKernel, StandardizeKernel
from dunnock.backends.cpu.lowering.steps import Operands, Steps, matrix_shape
from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.views import View
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.types import FLOAT32
from dunnock.ops.composites.fused import Formula, result_type
from dunnock.ops.composites.normalization import Softmax, Standardize
from dunnock.ops.primitives.reduction import Reduce


def _task_width(steps: Steps, rows: Dim, columns: Dim) -> int:
    """Whole cache lines of each row are read together, as long as that leaves a task for every thread."""
    lanes = steps.unit.lanes
    widths = [lanes * vectors for vectors in (4, 3, 2) if isinstance(columns, int) and columns % (lanes * vectors) == 0]
    return next((width for width in widths if rows != 1 or dims.at_least(columns, width * steps.threads)), lanes)


def lower_reduce(
    steps: Steps, op: Reduce, formula: Formula, inputs: list[View], shape: Shape, epilogue: Epilogue
) -> None:
    views = [view.broadcast(shape) for view in inputs]
    rank = len(shape)
    main = min(views, key=lambda view: view.strides.count(0))
    # The axis whose elements are adjacent goes last, as the one that vectors run along.
    order = sorted(op.axes, key=lambda axis: main.strides[axis] == 1)
    reduced = [view.transpose(order) for view in views]
    inner = next(split for split in range(len(order) + 1) if all(view.is_matrix(split) for view in reduced))
    last = max((axis for axis in range(rank) if epilogue.result.shape[axis] != 1), default=rank)
    split = rank if main.transpose(order).axes().strides[-1:] == (1,) else last
    operands = Operands()
    sources = tuple(
        Reduced(
            operands.access(replace(view, shape=epilogue.result.shape), split),
            own.axes(0, inner),
            own.axes(inner).split_last()[2],
        )
        for view, own in zip(views, reduced)
    )
    rows, columns = matrix_shape(epilogue.result.shape, split)
    kernel = ReduceKernel(
        op.function,
        result_type(formula, [view.dtype for view in views]),
        formula,
        sources,
        rows,
        columns,
        _task_width(steps, rows, columns),
        *matrix_shape(reduced[0].shape, inner),
        operands.output(epilogue, split),
    )
    steps.add(kernel, operands)


def lower_rows(steps: Steps, op: Softmax | Standardize, x: View, whole_sink: Epilogue) -> None:
    split = op.axis if isinstance(op, Softmax) else op.axes[0]
    if x.axes(split).strides not in ((), (1,)):
        x = steps.dense(x)
    with steps.as_matrix(whole_sink, split, FLOAT32) as epilogue:
        operands = Operands()
        fields = (operands.access(x, split), *matrix_shape(x.shape, split), operands.output(epilogue, split))
        operands.in_lockstep.append(fields[0].slot)
        steps.add(
            SoftmaxKernel(*fields) if isinstance(op, Softmax) else StandardizeKernel(*fields, op.epsilon), operands
        )
