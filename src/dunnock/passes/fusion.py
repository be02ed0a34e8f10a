"""Gathers element-wise nodes into formulas, and attaches each to the heavy node before it as an epilogue."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from dunnock.ir.graph import Graph, Op, Value
from dunnock.ops.elementwise import Pointwise
from dunnock.ops.fused import Call, Fused, Literal, Read, ReduceOf
from dunnock.ops.reduction import Reduce
from dunnock.ops.sources import data_of

_MOST_MEMBERS = 32
"""Beyond this, a formula runs out of registers and compiles slowly."""


@dataclass(eq=False)
class _Group:
    members: list[Value]
    """From the result backward."""
    anchor: Value | None = None


def _find_groups(graph: Graph, takes_epilogue: Callable[[Value], bool]) -> dict[Value, _Group]:
    """A node joins a group if nothing else reads it, and if it has the group's shape, so nothing is computed twice."""
    groups: dict[Value, _Group] = {}
    readers: dict[Value, set[_Group | None]] = defaultdict(set, {value: {None} for value in graph.outputs.values()})
    for node in reversed(graph.nodes):
        group = readers[node].pop() if len(readers[node]) == 1 else None
        if group is not None and group.members[0].shape != node.shape:
            group = None
        if isinstance(node.op, Pointwise):
            groups[node] = group if group is not None and len(group.members) < _MOST_MEMBERS else _Group([])
            groups[node].members.append(node)
        elif group is not None and group.anchor is None and takes_epilogue(node):
            group.anchor = node
        for source in node.inputs:
            readers[source].add(groups.get(node))
    return groups


def _fused_node(group: _Group, rebuilt: dict[Value, Value]) -> Value:
    anchor, root = group.anchor, group.members[0]
    operands = [] if anchor is None else [anchor]
    terms: dict[Value, Read | Literal | Call] = {operand: Read(0) for operand in operands}
    for member in reversed(group.members):
        for source in (source for source in member.inputs if source not in terms):
            if (data := data_of(source)) is not None and data.size == 1:
                terms[source] = Literal(data.tobytes(), data.dtype)
            else:
                terms[source] = Read(len(operands))
                operands.append(source)
        assert isinstance(member.op, Pointwise)
        terms[member] = Call(member.op, tuple(map(list(terms).index, member.inputs)))
    formula = tuple(terms.values())
    if anchor is None:
        op, inputs = Fused(formula, root.type), operands
    else:
        op, inputs = Fused(formula, root.type, anchor.op, len(anchor.inputs)), [*anchor.inputs, *operands[1:]]
    fused = op(*(rebuilt[source] for source in inputs))
    parts = [*([] if anchor is None else [anchor]), *reversed(group.members)]
    fused.origins = tuple(dict.fromkeys(origin for part in parts for origin in part.origins))
    return fused


def fuse_into_reductions(graph: Graph) -> Graph:
    """Where only a reduction reads a formula's result, it computes the formula as it goes."""
    uses = graph.use_counts()
    rebuilt: dict[Value, Value] = {}
    for old in graph.nodes:
        rebuilt[old] = node = old.with_inputs(tuple(rebuilt[source] for source in old.inputs))
        reduction = node.op.anchor if isinstance(node.op, Fused) else node.op
        if not isinstance(reduction, Reduce) or uses[old.inputs[0]] > 1:
            continue
        first, *others = node.inputs
        if isinstance(first.op, Fused) and first.op.anchor is None and first.inputs:
            op: Op = ReduceOf(reduction, first.op)
            if isinstance(node.op, Fused):
                op = replace(node.op, anchor=op, anchor_arity=len(first.inputs))
            rebuilt[old] = op(*first.inputs, *others)
            rebuilt[old].origins = node.origins + first.origins
    return graph.with_outputs({name: rebuilt[value] for name, value in graph.outputs.items()})


def fuse(graph: Graph, takes_epilogue: Callable[[Value], bool]) -> Graph:
    """Replace every element-wise node, even a lone one, by part of a `Fused` node."""
    groups = _find_groups(graph, takes_epilogue)
    rebuilt: dict[Value, Value] = {}
    for node in graph.nodes:
        if node not in groups:
            rebuilt[node] = node.with_inputs(tuple(rebuilt[source] for source in node.inputs))
        elif node is groups[node].members[0]:
            rebuilt[node] = _fused_node(groups[node], rebuilt)
    return graph.with_outputs({name: rebuilt[value] for name, value in graph.outputs.items()})
