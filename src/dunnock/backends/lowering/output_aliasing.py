"""Output aliasing: a kernel writes its result into the output or concatenation that wants it, and saves a copy."""

from __future__ import annotations

from collections.abc import Iterator

from dunnock.backends.lowering.program_builder import ProgramBuilder
from dunnock.backends.lowering.views import View
from dunnock.ir.dims import Dim
from dunnock.ir.graph import Graph
from dunnock.ir.values import Value
from dunnock.ops.primitives.movement import Concat, Reshape, Transpose


def concat_parts(node: Value, whole: View) -> Iterator[tuple[Value, View]]:
    assert isinstance(node.op, Concat)
    axis = node.op.axis
    start: Dim = 0
    for part in node.inputs:
        yield part, whole.narrow(axis, start, part.shape[axis])
        start = start + part.shape[axis]


def _is_dense_in_rows(view: View) -> bool:
    """Kernels store whole vectors only where the last axis is adjacent."""
    return view.axes().strides[-1:] in ((), (1,))


def alias_outputs(steps: ProgramBuilder, graph: Graph, outputs: dict[Value, View]) -> dict[Value, View]:
    aliases = dict(outputs)
    for node in reversed(graph.nodes):
        wishes: list[tuple[Value, View | None]] = []
        match node.op:
            case Concat():
                wishes.extend(concat_parts(node, aliases.setdefault(node, steps.allocate(node.type))))
            case Reshape() if node in aliases or isinstance(node.inputs[0].op, Transpose):
                alias = aliases.get(node) or steps.allocate(node.type)
                wishes.append((node.inputs[0], alias.reshape(node.inputs[0].shape)))
            case Transpose() if node in aliases:
                wishes.append((node.inputs[0], aliases[node].transpose(node.op.inverse)))
        for source, view in wishes:
            if view is not None and _is_dense_in_rows(view):
                aliases.setdefault(source, view)
    return aliases
