"""Walks a fused graph, and turns each node into a view, into copies, or into a back end's own steps."""

from __future__ import annotations

from collections.abc import Callable

from dunnock.backends.lowering.output_aliasing import alias_outputs, concat_parts
from dunnock.backends.lowering.program_builder import Epilogue, ProgramBuilder
from dunnock.backends.lowering.views import Measured, Storage, View
from dunnock.ir.graph import Graph
from dunnock.ir.values import Constant, Extents, Op, Value
from dunnock.ops.composites.fused import Fused
from dunnock.ops.primitives.backward import OptimizationBarrier
from dunnock.ops.primitives.movement import BroadcastTo, Concat, Pad, Reshape, Slice, Transpose
from dunnock.ops.primitives.scattering import Scatter

Lowering = Callable[[Op, list[View], Epilogue, Value], None]
"""Adds the steps of an operator that computes. It is given the node too, which may be a `Fused` one."""


def walk(graph: Graph, steps: ProgramBuilder, lower: Lowering) -> list[Storage]:
    """Gives the storage of the inputs, and then of the outputs."""
    views = {value: View.whole(Storage(), value.type) for value in graph.inputs.values()}
    results = [View.whole(Storage(), value.type) for value in graph.outputs.values()]
    outputs = dict(zip(graph.outputs.values(), results))
    ends = [view.storage for view in (*views.values(), *results)]
    updated = {graph.outputs[output]: views[graph.inputs[name]] for output, name in graph.updates.items()}
    aliases = alias_outputs(steps, graph, {value: view for value, view in outputs.items() if value not in updated})
    for node in graph.nodes:
        if node not in views:
            steps.origins = node.origins
            first_step = len(steps.infos)
            inputs = [views[source] for source in node.inputs]
            if (view := _as_view(steps, node, inputs)) is None:
                view = aliases.get(node) or steps.allocate(node.type)
                if node in updated and _can_overwrite(node, inputs, updated[node]):
                    view = outputs[node]
                elif node in updated and _scatters_into(node, inputs, updated[node]):
                    view = inputs[0] = outputs[node]  # They are the same memory, so the other rows need no copy.
                _compute(steps, node, inputs, view, lower)
            views[node] = view
            steps.note(node, view, first_step)
        if node in updated and views[node].storage is updated[node].storage:
            views[node] = steps.duplicate(views[node])
        if node in outputs:
            steps.copy(views[node], outputs[node])
    for value, result in zip(graph.outputs.values(), results):
        steps.copy(outputs[value], result)  # A back end's own rewrite may have merged two outputs.
    return ends


def _can_overwrite(node: Value, inputs: list[View], old: View) -> bool:
    """Whether each element of `old` is read only by the formula, for the element that replaces it."""
    first_operand = node.op.anchor_arity if isinstance(node.op, Fused) else len(inputs)
    uses = [(place, view) for place, view in enumerate(inputs) if view.storage is old.storage]
    return all(place >= first_operand and view.broadcast(node.shape).coincides(old) for place, view in uses)


def _scatters_into(node: Value, inputs: list[View], old: View) -> bool:
    if not isinstance(node.op, Scatter):
        return False
    return inputs[0].coincides(old) and all(view.storage is not old.storage for view in inputs[1:])


def _as_view(steps: ProgramBuilder, node: Value, inputs: list[View]) -> View | None:
    match node.op:
        case Constant():
            return steps.constant(node.op.data)
        case Extents():
            return View.whole(Measured(node.op), node.type)
        case Reshape(shape):
            return inputs[0].reshape(shape)
        case OptimizationBarrier():
            return inputs[0]
        case Transpose(order):
            return inputs[0].transpose(order)
        case Slice(axis, start, count, step):
            return inputs[0].narrow(axis, start, count, step)
        case BroadcastTo(shape):
            return inputs[0].broadcast(shape)
    return None


def _compute(steps: ProgramBuilder, node: Value, inputs: list[View], result: View, lower: Lowering) -> None:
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
        case Fused(formula, _, anchor, arity):
            epilogue = Epilogue(result, formula, tuple(view.broadcast(result.shape) for view in inputs[arity:]))
            if anchor is None:
                steps.map(epilogue)
            else:
                lower(anchor, inputs[:arity], epilogue, node)
        case op:
            lower(op, inputs, Epilogue(result), node)
