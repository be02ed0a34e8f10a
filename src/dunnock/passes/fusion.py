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


def _fused_node(members: Sequence[Value], anchor: Value | None) -> Value:
    """One node for `members`, which run from the result backward, and for the `anchor` whose epilogue they are."""
    root = members[0]
    operands = [] if anchor is None else [anchor]
    terms: dict[Value, Read | Literal | Call] = {operand: Read(0) for operand in operands}
    for member in reversed(members):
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
    fused = op(*inputs)
    parts = [*([] if anchor is None else [anchor]), *reversed(members)]
    fused.origins = tuple(dict.fromkeys(origin for part in parts for origin in part.origins))
    fused.labels = root.labels
    return fused


def fuse_into_reductions(graph: Graph) -> Graph:
    """Where only a reduction reads a formula's result, it computes the formula as it goes."""
    uses = graph.use_counts()

    def join(old: Value, node: Value) -> Value | None:
        reduction = node.op.anchor if isinstance(node.op, Fused) else node.op
        if not isinstance(reduction, Reduce) or uses[old.inputs[0]] > 1:
            return None
        first, *others = node.inputs
        if not isinstance(first.op, Fused) or first.op.anchor is not None or not first.inputs:
            return None
        op: Op = ReduceOf(reduction, first.op)
        if isinstance(node.op, Fused):
            op = replace(node.op, anchor=op, anchor_arity=len(first.inputs))
        fused = op(*first.inputs, *others)
        fused.origins = node.origins + first.origins
        fused.labels = node.labels
        return fused

    return graph.mapped(join)


def fuse_takes(graph: Graph) -> Graph:
    """Where only a formula reads a gather, as in a resize, it reads through the indices itself."""
    uses = graph.use_counts()

    def join(old: Value, node: Value) -> Value | None:
        if not isinstance(node.op, Fused) or node.op.anchor is not None:
            return None
        takes = [
            new
            for source, new in zip(old.inputs, node.inputs)
            if isinstance(new.op, Take) and uses[source] == 1 and new.shape == node.shape
        ]
        # A fault is reported under one node's name, with one extent.
        takes = [take for take in takes if _is_like(take, takes[0])]
        if not takes or len(set(node.inputs)) != len(node.inputs):
            return None
        order = [*takes, *(source for source in node.inputs if source not in takes)]
        formula = tuple(
            Read(order.index(node.inputs[term.index])) if isinstance(term, Read) else term for term in node.op.formula
        )
        assert isinstance(takes[0].op, Take)
        op = OfTakes(takes[0].op.axis, len(takes), replace(node.op, formula=formula))
        fused = op(*(part for take in takes for part in take.inputs), *order[len(takes) :])
        fused.origins = tuple(dict.fromkeys(takes[0].origins + node.origins))
        fused.labels = node.labels
        return fused

    return graph.mapped(join)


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

    def join(node: Value, copy: Value) -> Value | None:
        if node not in runs:
            return None
        run = [copy]
        while len(run) < len(runs[node]):
            run.insert(0, run[0].inputs[0])
        inputs = [run[0].inputs, *(member.inputs[1:] for member in run[1:])]
        links = (Link(member.op, len(own), member.type) for member, own in zip(run, inputs))
        chain = Chain(tuple(links))(*(source for own in inputs for source in own))
        chain.origins = tuple(dict.fromkeys(origin for member in run for origin in member.origins))
        chain.labels = node.labels
        return chain

    return graph.mapped(join)


def fuse(graph: Graph, takes_epilogue: Callable[[Value], bool]) -> Graph:
    """Replace every element-wise node, even a lone one, by part of a `Fused` node."""
    groups = _find_groups(graph, takes_epilogue)
    unfused: dict[Value, Value] = {}

    def join(node: Value, copy: Value) -> Value | None:
        unfused[node] = copy
        group = groups.get(node)
        if group is None or node is not group.members[0]:
            return None
        return _fused_node([unfused[member] for member in group.members], group.anchor and unfused[group.anchor])

    return graph.mapped(join)
