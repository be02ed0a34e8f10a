"""Lowers running totals."""

from __future__ import annotations

from dunnock.backends.cpu.kernels.running import AccumulateKernel
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.views import View
from dunnock.ir import dims
from dunnock.ops.composites.cumulative import Accumulate


def lower_accumulate(steps: Steps, op: Accumulate, x: View, whole_sink: Epilogue) -> None:
    split = op.axis + 1
    x = x if x.is_matrix(split) else steps.dense(x)
    with steps.as_matrix(whole_sink, split, x.dtype) as epilogue:
        operands = Operands()
        kernel = AccumulateKernel(
            function=op.function,
            source=operands.access(x, split),
            outer=dims.product(x.shape[: op.axis]),
            length=x.shape[op.axis],
            columns=dims.product(x.shape[split:]),
            lanes=steps.unit.lanes,
            output=operands.output(epilogue, split),
        )
        steps.add(kernel, operands)
