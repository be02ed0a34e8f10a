"""Gathers element-wise nodes into formulas, and attaches each to the heavy node before it as an epilogue."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dunnock.ir.graph import Graph
from dunnock.ir.values import Op, Pointwise, Value, data_of
from dunnock.ops.composites.fused import Call, Chain, Fused, Link, Literal, OfTakes, Read, ReduceOf
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.reduction import Reduce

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
    fused.labels = root.labels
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
            rebuilt[old].origins, rebuilt[old].labels = node.origins + first.origins, node.labels
    return graph.with_outputs({name: rebuilt[value] for name, value in graph.outputs.items()})


def fuse_takes(graph: Graph) -> Graph:
    """Where only a formula reads a gather, as in a resize, it reads through the indices itself."""
    uses = graph.use_counts()
    rebuilt: dict[Value, Value] = {}
    for old in graph.nodes:
        rebuilt[old] = node = old.with_inputs(tuple(rebuilt[source] for source in old.inputs))
        if not isinstance(node.op, Fused) or node.op.anchor is not None:
            continue
        takes = [
            new
            for source, new in zip(old.inputs, node.inputs)
            if isinstance(new.op, Take) and uses[source] == 1 and new.shape == node.shape
        ]
        # A fault is reported under one node's name, with one extent.
        takes = [take for take in takes if _is_like(take, takes[0])]
        if takes and len(set(node.inputs)) == len(node.inputs):
            order = [*takes, *(source for source in node.inputs if source not in takes)]
            formula = tuple(
                Read(order.index(node.inputs[term.index])) if isinstance(term, Read) else term
                for term in node.op.formula
            )
            assert isinstance(takes[0].op, Take)
            op = OfTakes(takes[0].op.axis, len(takes), replace(node.op, formula=formula))
            rebuilt[old] = fused = op(*(part for take in takes for part in take.inputs), *order[len(takes) :])
            fused.origins, fused.labels = tuple(dict.fromkeys(takes[0].origins + node.origins)), node.labels
    return graph.with_outputs({name: rebuilt[value] for name, value in graph.outputs.items()})


def _is_like(take: Value, other: Value) -> bool:
    shapes = [[source.shape for source in each.inputs] for each in (take, other)]
    return (take.op, take.origins, shapes[0]) == (other.op, other.origins, shapes[1])


def fuse_chains(graph: Graph, choose: Callable[[Sequence[Value]], bool]) -> Graph:
    """Join runs of three or two nodes, where each is the first input of the next, that `choose` accepts."""
    uses = graph.use_counts()

    def run_to(node: Value, length: int) -> list[Value]:
        run = [node]
        while (
            len(run) < length and run[0].inputs and uses[first := run[0].inputs[0]] == 1 == run[0].inputs.count(first)
        ):
            run.insert(0, first)
        return run

    runs: dict[Value, list[Value]] = {}
    taken: set[Value] = set()
    for length in (3, 2):
        for node in graph.nodes:
            if len(run := run_to(node, length)) == length and taken.isdisjoint(run) and choose(run):
                runs[node] = run
                taken.update(run)
    rebuilt: dict[Value, Value] = {}
    for node in graph.nodes:
        if node in runs:
            inputs = [member.inputs[min(place, 1) :] for place, member in enumerate(runs[node])]
            links = (Link(member.op, len(own), member.type) for member, own in zip(runs[node], inputs))
            rebuilt[node] = chain = Chain(tuple(links))(*(rebuilt[source] for own in inputs for source in own))
            chain.origins = tuple(dict.fromkeys(origin for member in runs[node] for origin in member.origins))
            chain.labels = node.labels
        elif node not in taken:
            rebuilt[node] = node.with_inputs(tuple(rebuilt[source] for source in node.inputs))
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
