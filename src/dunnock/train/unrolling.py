"""Writes a recurrent layer out step by step, which gives it a gradient."""

from __future__ import annotations

from dunnock.ir.graph import Graph
from dunnock.ir.values import Value
from dunnock.ops.functions.rnn_steps import part_of, unrolled
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.passes.rewrite import Rewriter


def unroll_recurrences(graph: Graph) -> Graph:
    """Those before the first variable stay whole, unless they have dropout."""
    varying = {value for name, value in graph.inputs.items() if name.startswith("weight ")}
    varying.update(node for node in graph.nodes if not varying.isdisjoint(node.inputs))
    layers = {node: node.op for node in graph.nodes if isinstance(node.op, Recurrence)}
    wanted = {node.origins for node, op in layers.items() if node in varying or op.dropout}

    def expand(node: Value) -> Value | None:
        return unrolled(node.op, *node.inputs) if isinstance(node.op, Recurrence) and node.origins in wanted else None

    # `part_of` spares the step the states that nothing reads, and their gradients of zero.
    return Rewriter(graph).apply([expand, part_of]) if wanted else graph
