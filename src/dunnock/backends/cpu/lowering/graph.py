"""Walks a fused graph, and turns each node into a view or into steps."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.backends.cpu.kernels.elementwise import MapKernel
from dunnock.backends.cpu.lowering.backward import lower_pool_choice, lower_unpool, lower_weight_gradient
from dunnock.backends.cpu.lowering.homes import concat_parts, find_homes
from dunnock.backends.cpu.lowering.indexing import lower_scatter, lower_sort, lower_take, wanted_prefixes
from dunnock.backends.cpu.lowering.products import lower_matmul, lower_nibble_matmul
from dunnock.backends.cpu.lowering.recurrences import lower_recurrence
from dunnock.backends.cpu.lowering.reductions import lower_reduce, lower_rows
from dunnock.backends.cpu.lowering.running import lower_accumulate
from dunnock.backends.cpu.lowering.steps import Operands, Sink, Step, Steps
from dunnock.backends.cpu.lowering.views import Measured, Storage, View
from dunnock.backends.cpu.lowering.windows import lower_conv, lower_window
from dunnock.backends.cpu.target import VectorUnit
from dunnock.ir.dims import Dim
from dunnock.ir.graph import Graph, Op, Value
from dunnock.ops.backward import Again, ConvWeightGradient, PoolChoice, Unpool
from dunnock.ops.convolution import Conv
from dunnock.ops.cumulative import Accumulate
from dunnock.ops.fused import COPY, Fused, ReduceOf
from dunnock.ops.indexing import Take
from dunnock.ops.matmul import MatMul
from dunnock.ops.movement import BroadcastTo, Concat, Pad, Reshape, Slice, Transpose
from dunnock.ops.nibbles import NibbleMatMul
from dunnock.ops.normalization import Softmax, Standardize
from dunnock.ops.pooling import Pool
from dunnock.ops.recurrence import Recurrence
from dunnock.ops.reduction import Reduce
from dunnock.ops.scattering import Scatter
from dunnock.ops.sorting import ArgSort
from dunnock.ops.sources import Constant, Extents, Iota
from dunnock.passes.fusion import fuse, fuse_into_reductions
from dunnock.passes.ordering import order_updates


@dataclass(frozen=True)
class Lowered:
    steps: list[Step]
    ends: list[Storage]
    """Of the inputs, and then the outputs."""


def _takes_epilogue(node: Value) -> bool:
    return isinstance(
        node.op, Conv | ConvWeightGradient | MatMul | NibbleMatMul | Pool | Reduce | Softmax | Standardize | Iota
    )


def lower(graph: Graph, unit: VectorUnit, threads: int) -> Lowered:
    graph, steps = order_updates(fuse_into_reductions(fuse(graph, _takes_epilogue))), Steps(unit, threads)
    views = {value: View.whole(Storage(), value.type) for value in graph.inputs.values()}
    outputs = {value: View.whole(Storage(), value.type) for value in graph.outputs.values()}
    ends = [view.storage for view in (*views.values(), *outputs.values())]
    updated = {graph.outputs[output]: views[graph.inputs[name]] for output, name in graph.updates.items()}
    homes = find_homes(steps, graph, {value: view for value, view in outputs.items() if value not in updated})
    prefixes = wanted_prefixes(graph)
    for node in graph.nodes:
        if node not in views:
            steps.origin = node.origin
            inputs = [views[source] for source in node.inputs]
            if (view := _as_view(steps, node, inputs)) is None:
                view = homes.get(node) or steps.allocate(node.type)
                if node in updated and _can_overwrite(node, inputs, updated[node]):
                    view = outputs[node]
                _compute(steps, node, inputs, view, prefixes.get(node))
            views[node] = view
        if node in updated and views[node].storage is updated[node].storage:
            views[node] = steps.duplicate(views[node])
        if node in outputs:
            steps.copy(views[node], outputs[node])
    return Lowered(steps.steps, ends)


def _can_overwrite(node: Value, inputs: list[View], old: View) -> bool:
    """Whether each element of `old` is read only by the formula, for the element that replaces it."""
    first_operand = node.op.anchor_arity if isinstance(node.op, Fused) else len(inputs)
    uses = [(place, view) for place, view in enumerate(inputs) if view.storage is old.storage]
    return all(place >= first_operand and view.broadcast(node.shape).coincides(old) for place, view in uses)


def _as_view(steps: Steps, node: Value, inputs: list[View]) -> View | None:
    match node.op:
        case Constant():
            return steps.constant(node.op.data)
        case Extents():
            return View.whole(Measured(node.op), node.type)
        case Reshape(shape):
            return inputs[0].reshape(shape)
        case Again():
            return inputs[0]
        case Transpose(order):
            return inputs[0].transpose(order)
        case Slice(axis, start, count, step):
            return inputs[0].narrow(axis, start, count, step)
        case BroadcastTo(shape):
            return inputs[0].broadcast(shape)
    return None


def _compute(steps: Steps, node: Value, inputs: list[View], result: View, wanted: Dim | None) -> None:
    match node.op:
        case Reshape():
            if (unshaped := result.reshape(inputs[0].shape)) is not None:
                steps.copy(inputs[0], unshaped)
            else:
                steps.copy(View.whole(steps.dense(inputs[0]).storage, node.type), result)
        case Concat():
            for part, (_, place) in zip(inputs, concat_parts(node, result)):
                steps.copy(part, place)
        case Pad(before):
            steps.pad(inputs[0], inputs[1], before, result)
        case Take(axis):
            lower_take(steps, axis, inputs[0], inputs[1], result)
        case Scatter():
            lower_scatter(steps, node.op, inputs[0], inputs[1], inputs[2], result)
        case ArgSort():
            lower_sort(steps, node.op, inputs[0], result, wanted)
        case PoolChoice():
            lower_pool_choice(steps, node.op, inputs[0], result)
        case Unpool():
            lower_unpool(steps, node.op, inputs, result)
        case Recurrence():
            lower_recurrence(steps, node.op, inputs, result)
        case Fused(formula, _, anchor, arity):
            sink = Sink(result, formula, tuple(view.broadcast(result.shape) for view in inputs[arity:]))
            if anchor is None:
                steps.map(sink)
            else:
                _lower_anchor(steps, anchor, inputs[:arity], sink)
        case op:
            _lower_anchor(steps, op, inputs, Sink(result))


def _lower_anchor(steps: Steps, op: Op, inputs: list[View], sink: Sink) -> None:
    match op:
        case Conv():
            lower_conv(steps, op, inputs[0], inputs[1], sink)
        case MatMul():
            lower_matmul(steps, op, inputs[0], inputs[1], sink)
        case NibbleMatMul():
            lower_nibble_matmul(steps, op, inputs, sink)
        case Pool(function, window):
            lower_window(steps, function, window, inputs[0], sink)
        case Reduce():
            lower_reduce(steps, op, COPY, inputs, inputs[0].shape, sink)
        case ReduceOf(reduction, elements):
            lower_reduce(steps, reduction, elements.formula, inputs, elements.result.shape, sink)
        case ConvWeightGradient():
            lower_weight_gradient(steps, op, inputs[0], inputs[1], sink)
        case Accumulate():
            lower_accumulate(steps, op, inputs[0], sink)
        case Softmax() | Standardize():
            lower_rows(steps, op, inputs[0], sink)
        case Iota(count):
            operands = Operands()
            steps.add(MapKernel(1, count, operands.output(sink, 0), counts=True), operands)
        case _:
            raise AssertionError(f"{op} was accepted, but has no lowering")
