"""Gives each node to the first back end that accepts it, and cuts the graph where the back end changes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dunnock.backends.devices import DeviceBackend, DeviceBuffer, End
from dunnock.backends.protocol import Backend
from dunnock.ir import dims
from dunnock.ir.errors import Origin, Problem, raise_any
from dunnock.ir.graph import Graph, ancestry, copied
from dunnock.ir.values import Composite, Constant, Extents, Value
from dunnock.ops.control import Control
from dunnock.ops.primitives.movement import Reshape
from dunnock.ops.primitives.sources import Input
from dunnock.passes.ordering import with_updates

Hints: TypeAlias = Mapping[str, str]
Kept: TypeAlias = Mapping[str, str | None]
"""Inputs that only runs change, each with the output that is its next value, or None if it is constant."""


@dataclass(frozen=True)
class Segment:
    """A piece of the graph. `inputs` and `outputs` are the values of the whole graph that its ends stand for.

    One with no back end holds control `nodes`, which the runtime does itself.
    """

    backend: Backend | None
    nodes: list[Value]
    graph: Graph
    inputs: list[Value]
    outputs: list[Value]


def _is_given(node: Value) -> bool:
    return isinstance(node.op, Input | Constant | Extents)


def _copy_of(value: Value, origins: tuple[Origin, ...]) -> Value:
    copy = Reshape(value.shape)(value)
    copy.origins = origins
    return copy


def with_own_results(graph: Graph) -> Graph:
    """Make each output the result of a node of its own, by copying those that are inputs, constants or repeats.

    Control nodes read tensors in memory, so their constant operands are copied too.
    """

    def with_operands_in_memory(node: Value, copy: Value) -> Value | None:
        if not isinstance(node.op, Control):
            return None
        operands = (_copy_of(x, node.origins) if isinstance(x.op, Constant | Extents) else x for x in copy.inputs)
        return copy.with_inputs(tuple(operands))

    if any(isinstance(node.op, Control) for node in graph.nodes):
        graph = graph.mapped(with_operands_in_memory)
    outputs: dict[str, Value] = {}
    taken: set[Value] = set()
    for name, value in graph.outputs.items():
        outputs[name] = _copy_of(value, (Origin(name, "output"),)) if _is_given(value) or value in taken else value
        taken.add(outputs[name])
    return graph.with_outputs(outputs)


def _preferred(node: Value, backends: Sequence[Backend], hints: Hints) -> Sequence[Backend]:
    hint = next((hints[origin.name] for origin in node.origins if origin.name in hints), None)
    return backends if hint is None else sorted(backends, key=lambda backend: backend.name != hint)


def _runs(backend: Backend, node: Value) -> bool:
    """Whole, or through its parts."""
    if _is_given(node) or backend.refusal(node) is None:
        return True
    if not isinstance(node.op, Composite):
        return False
    return all(_runs(backend, part) for part in ancestry([node.op.decompose(*node.inputs)], stop=node.inputs))


def stays_whole(composite: Value, backends: Sequence[Backend], hints: Hints) -> bool:
    """Whether a back end claims it, and none before that one could run all its parts."""
    order = _preferred(composite, backends, hints)
    first = next((place for place, backend in enumerate(order) if backend.refusal(composite) is None), None)
    return first is not None and not any(_runs(backend, composite) for backend in order[:first])


def assign(
    graph: Graph, backends: Sequence[Backend], hints: Hints
) -> tuple[dict[Value, Backend | None], dict[Value, list[str]]]:
    """Each node's back end, and why those before it refused. A control node has none."""
    chosen: dict[Value, Backend | None] = {}
    refusals: dict[Value, list[str]] = {}
    problems: list[Problem] = []
    for node in (node for node in graph.nodes if not _is_given(node)):
        refusals[node] = []
        if isinstance(node.op, Control):
            chosen[node] = None
            continue
        for backend in _preferred(node, backends, hints):
            if (reason := backend.refusal(node)) is None:
                chosen[node] = backend
                break
            refusals[node].append(f"the {backend.name!r} back end cannot run it: {reason}")
        else:
            problem = Problem(cause="; ".join(refusals[node]), remedy="add 'reference' to the list of back ends")
            problems.append(problem.at(origins_of(node)[0]))
    raise_any(problems)
    return chosen, refusals


def origins_of(node: Value) -> tuple[Origin, ...]:
    return node.origins or (Origin("", type(node.op).__name__),)


def split(graph: Graph, chosen: dict[Value, Backend | None]) -> list[Segment]:
    """Each node joins the earliest segment of its back end that comes no sooner than its inputs."""
    owners: list[Backend | None] = []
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
    rank = {value: number for number, value in enumerate([*graph.inputs.values(), *graph.outputs.values()])}
    return [_cut(backend, nodes, exported, updated, rank) for backend, nodes in zip(owners, members)]


def _cut(
    backend: Backend | None,
    nodes: list[Value],
    exported: set[Value],
    updated: dict[Value, Value],
    rank: dict[Value, int],
) -> Segment:
    """The ends keep their `rank` in the whole graph: the order of the outputs steers the order of the nodes."""
    own, read = set(nodes), dict.fromkeys(source for node in nodes for source in node.inputs)
    inputs = [value for value in read if value not in own and not isinstance(value.op, Constant | Extents)]
    inputs.sort(key=lambda value: rank.get(value, -1))
    copies = {value: Input(str(place), value.type)() for place, value in enumerate(inputs)}
    copies |= {value: value for value in read if isinstance(value.op, Constant | Extents)}
    copies = copied(nodes, copies)
    outputs = sorted((node for node in nodes if node in exported), key=lambda node: rank.get(node, -1))
    updates = {str(at): str(inputs.index(updated[v])) for at, v in enumerate(outputs) if updated.get(v) in copies}
    own_inputs, own_outputs = (
        {str(index): copies[value] for index, value in enumerate(values)} for values in (inputs, outputs)
    )
    return Segment(backend, nodes, with_updates(Graph(own_inputs, own_outputs), updates), inputs, outputs)


def device_ends(graph: Graph, segments: Sequence[Segment]) -> dict[int, tuple[list[End], list[End]]]:
    """For each segment on a device, by its number. A tensor goes to a device once, and leaves it only if it must."""
    uses = Counter((part.backend, value) for part in segments for value in (*part.inputs, *part.outputs))
    device_buffers = {key: DeviceBuffer() for key, count in uses.items() if count > 1}
    present: set[tuple[Backend, Value]] = set()
    ends = {}
    for number, part in enumerate(segments):
        if isinstance(part.backend, DeviceBackend):
            device = part.backend
            leaving = {value for other in segments if other.backend is not device for value in other.inputs}
            leaving.update(graph.outputs.values())
            ends[number] = (
                [End((device, value) not in present, device_buffers.get((device, value))) for value in part.inputs],
                [End(value in leaving, device_buffers.get((device, value))) for value in part.outputs],
            )
            present.update((device, value) for value in (*part.inputs, *part.outputs))
    return ends


def with_kept_ends(
    graph: Graph, segment: Segment, ends: tuple[list[End], list[End]], kept: Kept
) -> tuple[list[End], list[End]]:
    """For a graph that is this one segment, so that nothing else reads a kept tensor and a run succeeds as a whole."""
    inputs, outputs = map(list, ends)
    for name, following in kept.items():
        value = graph.inputs[name]
        if value in segment.inputs and dims.is_static(value.shape):
            number = segment.inputs.index(value)
            inputs[number] = End(kept_as=number)
            if following is not None:
                outputs[segment.outputs.index(graph.outputs[following])] = End(kept_as=number)
    return inputs, outputs
