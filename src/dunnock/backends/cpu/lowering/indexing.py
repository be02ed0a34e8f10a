"""Lowers gathers, scatters and sorts."""

from __future__ import annotations

from dunnock.backends.cpu.kernels.indexing import ScatterKernel, TakeKernel
from dunnock.backends.cpu.kernels.sort import SortKernel
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.lowering.ledger import Sink, as_bits
from dunnock.backends.lowering.views import View
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.graph import Graph, Value
from dunnock.ops.movement import Slice
from dunnock.ops.scattering import Scatter
from dunnock.ops.sorting import ArgSort


def lower_take(steps: Steps, axis: int, x: View, indices: View, result: View) -> None:
    x = as_bits(x if x.is_matrix(axis + 1) else steps.dense(x))
    split = axis + len(indices.shape)
    with steps.as_matrix(Sink(as_bits(result)), split, x.dtype) as sink:
        operands = Operands()
        kernel = TakeKernel(
            extent=x.shape[axis],
            index_slot=operands.slot(indices),
            index_dtype=indices.dtype,
            indices=indices.axes(),
            columns=dims.product(x.shape[axis + 1 :]),
            source=operands.access(x.narrow(axis, 0, 1), axis + 1),
            outer=dims.product(x.shape[:axis]),
            axis_stride=x.strides[axis],
            output=operands.output(sink, split),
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
        index_slot=operands.slot(indices),
        index_dtype=indices.dtype,
        indices=indices.axes(),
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
