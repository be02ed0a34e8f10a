"""Writes a recurrent layer out step by step, which gives it a gradient."""

from __future__ import annotations

from dunnock.ir.errors import error
from dunnock.ir.graph import Graph
from dunnock.ir.values import Value, constant
from dunnock.ops.composites.fused import compute_formula
from dunnock.ops.functions.rearranging import pick
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Concat, broadcast_to, narrow, unsqueeze
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.ops.primitives.sources import Input
from dunnock.passes.rewrite import Rewriter


def _rows(x: Value, axis: int) -> list[Value]:
    count = x.shape[axis]
    if not isinstance(count, int):
        raise error(f"its sequence has the dynamic length {count}", "fix it with shapes=, to train that layer")
    return [pick(x, axis, place) for place in range(count)]


def unrolled(op: Recurrence, gates: Value, weights: Value, initial: Value, parameters: Value) -> Value:
    units, states, settings, history = weights.shape[0], _rows(initial, 1), _rows(parameters, 0), []
    for step in _rows(gates, 0):
        inputs, first = _rows(step, 1), 0
        for phase in op.phases:
            product = MatMul()(states[phase.source], narrow(weights, 1, first * units, phase.gates * units))
            products, first = (
                [narrow(product, 1, gate * units, units) for gate in range(phase.gates)],
                first + phase.gates,
            )
            for update in phase.updates:
                operands = [*inputs, *products, *states, *settings]
                new = compute_formula(update.formula, operands, constant, lambda each, *arguments: each(*arguments))
                states[update.state] = broadcast_to(new, states[update.state].shape)
        history.append(unsqueeze(Concat(1)(*(unsqueeze(state, [1]) for state in states)), [0]))
    return Concat(0)(*history)


def unroll_recurrences(graph: Graph) -> Graph:
    """Those before the first variable stay whole."""
    varying = {node for node in graph.nodes if isinstance(node.op, Input) and node.op.name.startswith("weight ")}
    varying.update(node for node in graph.nodes if not varying.isdisjoint(node.inputs))
    wanted = {node.origins for node in varying if isinstance(node.op, Recurrence)}

    def unroll(node: Value) -> Value | None:
        return unrolled(node.op, *node.inputs) if isinstance(node.op, Recurrence) and node.origins in wanted else None

    return Rewriter(graph).apply([unroll]) if wanted else graph
