"""Gives each node to the first back end that accepts it, and cuts the graph where the back end changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dunnock.backends.protocol import Backend
from dunnock.ir.errors import Origin, Problem, raise_any
from dunnock.ir.graph import Graph, Value
from dunnock.ops.movement import Reshape
from dunnock.ops.sources import Constant, Extents, Input


@dataclass(frozen=True, kw_only=True)
class Fallback:
    """A node of the file that runs, whole or in part, on `backend` because those before it refused."""

    node: str
    operator: str
    backend: str
    reason: str


@dataclass(frozen=True)
class Segment:
    """A piece of the graph. `inputs` and `outputs` are the values of the whole graph that its ends stand for."""

    backend: Backend
    graph: Graph
    inputs: list[Value]
    outputs: list[Value]


def _is_given(node: Value) -> bool:
    return isinstance(node.op, Input | Constant | Extents)


def with_own_outputs(graph: Graph) -> Graph:
    """Make each output the result of a node of its own, by copying those that are inputs, constants or repeats."""
    outputs: dict[str, Value] = {}
    taken: set[Value] = set()
    for name, value in graph.outputs.items():
        if _is_given(value) or value in taken:
            value = Reshape(value.shape)(value)
            value.origins = (Origin(name, "output"),)
        outputs[name] = value
        taken.add(value)
    return graph.with_outputs(outputs)


def assign(graph: Graph, backends: Sequence[Backend]) -> tuple[dict[Value, Backend], tuple[Fallback, ...]]:
    chosen: dict[Value, Backend] = {}
    fallbacks: list[Fallback] = []
    problems: list[Problem] = []
    for node in (node for node in graph.nodes if not _is_given(node)):
        origin = node.origin or Origin("", type(node.op).__name__)
        reasons = []
        for backend in backends:
            if (reason := backend.refusal(node)) is None:
                chosen[node] = backend
                break
            reasons.append(f"the {backend.name!r} back end cannot run it: {reason}")
        reason = "; ".join(reasons)
        if node not in chosen:
            problems.append(Problem(cause=reason, remedy="add 'reference' to the list of back ends").at(origin))
        elif reasons:
            fallbacks.append(Fallback(node=origin.name, operator=origin.operator, backend=backend.name, reason=reason))
    raise_any(problems)
    return chosen, tuple(dict.fromkeys(fallbacks))


def split(graph: Graph, chosen: dict[Value, Backend]) -> list[Segment]:
    """Each node joins the earliest segment of its back end that comes no sooner than its inputs."""
    owners: list[Backend] = []
    members: list[list[Value]] = []
    place: dict[Value, int] = {}
    for node, backend in chosen.items():
        earliest = max((place.get(source, 0) for source in (*node.inputs, *graph.after.get(node, ()))), default=0)
        if backend not in owners[earliest:]:
            owners.append(backend)
            members.append([])
        place[node] = owners.index(backend, earliest)
        members[place[node]].append(node)
    exported = {source for node in place for source in node.inputs if place.get(source) != place[node]}
    exported.update(graph.outputs.values())
    updated = {graph.outputs[output]: graph.inputs[name] for output, name in graph.updates.items()}
    rank = {value: number for number, value in enumerate(graph.outputs.values())}
    return [_cut(backend, nodes, exported, updated, rank) for backend, nodes in zip(owners, members)]


def _cut(
    backend: Backend, nodes: list[Value], exported: set[Value], updated: dict[Value, Value], rank: dict[Value, int]
) -> Segment:
    """The outputs keep their `rank` in the whole graph, since their order steers the order of the nodes."""
    copies: dict[Value, Value] = {}
    inputs: list[Value] = []
    for node in nodes:
        for source in node.inputs:
            if source not in copies and not isinstance(source.op, Constant | Extents):
                copies[source] = Input(str(len(inputs)), source.type)()
                inputs.append(source)
        copies[node] = node.with_inputs(tuple(copies.get(source, source) for source in node.inputs))
    outputs = sorted((node for node in nodes if node in exported), key=lambda node: rank.get(node, -1))
    updates = {str(at): str(inputs.index(updated[v])) for at, v in enumerate(outputs) if updated.get(v) in copies}
    own_inputs, own_outputs = (
        {str(index): copies[value] for index, value in enumerate(values)} for values in (inputs, outputs)
    )
    return Segment(backend, Graph(own_inputs, own_outputs, updates), inputs, outputs)
