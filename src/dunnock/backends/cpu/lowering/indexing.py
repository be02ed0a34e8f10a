"""Lowers gathers, scatters and sorts."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.backends.cpu.kernels.indexing import Gathered, Indices, ScatterKernel, TakeKernel
from dunnock.backends.cpu.kernels.sort import SortKernel
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.lowering.program_builder import Epilogue, as_bits
from dunnock.backends.lowering.views import View
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.graph import Graph
from dunnock.ir.values import Value
from dunnock.ops.primitives.movement import Slice
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sorting import ArgSort


def _indices(operands: Operands, view: View) -> Indices:
    return Indices(operands.slot(view), view.dtype, view.axes())


def lower_take(steps: Steps, axis: int, pairs: Sequence[tuple[View, View]], epilogue: Epilogue) -> None:
    """Each pair is a tensor and its indices, all of the same shapes."""
    (first, chosen), operands = pairs[0], Operands()
    start, rest = axis + len(chosen.shape), first.shape[axis + 1 :]
    inner = next(
        count
        for count in range(len(rest) + 1)
        if all(view.is_matrix(start + count) for view in epilogue.views)
        and all(x.is_matrix(axis + 1 + count) for x, _ in pairs)
    )
    kernel = TakeKernel(
        extent=first.shape[axis],
        columns=dims.product(rest[inner:]),
        sources=tuple(
            Gathered(
                _indices(operands, indices), operands.access(x.narrow(axis, 0, 1), axis + 1 + inner), x.strides[axis]
            )
            for x, indices in pairs
        ),
        outer=dims.product(first.shape[:axis]),
        positions=chosen.type.size,
        inner=dims.product(rest[:inner]),
        output=operands.output(epilogue, start + inner),
    )
    steps.add(kernel, operands)


def lower_scatter(steps: Steps, op: Scatter, x: View, indices: View, updates: View, result: View) -> None:
    split = len(indices.shape)
    changed = result if result.is_matrix(1) else steps.allocate(result.type)
    updates = updates if updates.is_matrix(split) else steps.dense(updates)
    steps.copy(x, changed)
    as_operand = as_bits if op.function is None else lambda view: view
    operands = Operands(in_lockstep=[0])
    kernel = ScatterKernel(
        result=operands.access(as_operand(changed), 1),
        updates=operands.access(as_operand(updates), split),
        extent=x.shape[0],
        indices=_indices(operands, indices),
        columns=dims.product(x.shape[1:]),
        function=op.function,
    )
    steps.add(kernel, operands, elements=updates.type.size)
    steps.copy(changed, result)


def wanted_prefixes(graph: Graph) -> dict[Value, Dim]:
    """The sorts of which only the first positions are read, as in a top-k, with how many."""
    uses = graph.use_counts()
    return {
        source: node.op.count
        for node in graph.nodes
        for source in node.inputs
        if isinstance(node.op, Slice) and isinstance(source.op, ArgSort) and uses[source] == 1
        if (node.op.axis, node.op.start, node.op.step) == (source.op.axis, 0, 1)
    }


def lower_sort(steps: Steps, op: ArgSort, x: View, result: View, wanted: Dim | None) -> None:
    last, length = len(x.shape) - 1, x.shape[op.axis]
    order = [*(axis for axis in range(len(x.shape)) if axis != op.axis), op.axis]
    operands = Operands(in_lockstep=[0])
    kernel = SortKernel(
        result=operands.access(result.transpose(order), last),
        source=operands.access(x.transpose(order), last),
        rows=dims.product(x.shape[axis] for axis in order[:-1]),
        length=length,
        wanted=length if wanted is None else wanted,
        descending=op.descending,
    )
    steps.add(kernel, operands)
