"""Where a session's nodes run, in the names of the user's model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dunnock.backends.protocol import Backend, End
from dunnock.ir.graph import Graph
from dunnock.ir.values import Value
from dunnock.ops.control import DataSize
from dunnock.runtime.partition import Segment, origins_of

HOST = "host"
_COLOURS = ("lightblue", "moccasin", "palegreen", "pink", "thistle", "khaki")


@dataclass(frozen=True, kw_only=True)
class Fallback:
    """A node of the file that runs, whole or in part, on `backend` because those before it refused."""

    node: str
    operator: str
    backend: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class PlacedNode:
    """A node of the model, or a part of one, with the reasons of the back ends that were asked before its own."""

    node: str
    operator: str
    backend: str
    refusals: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Copy:
    """Made in every run. `tensor` is an input's name, or the node that makes it. One end is "host"."""

    tensor: str
    source: str
    destination: str


_Box = tuple[str, str, str]
"""A name, an operator, and a back end or the host."""


@dataclass(frozen=True)
class Placement:
    """A node that was folded away is not among `nodes`, and one whose parts were split is there for each back end."""

    nodes: tuple[PlacedNode, ...]
    copies: tuple[Copy, ...]
    _arrows: tuple[tuple[_Box, _Box], ...] = field(repr=False)

    def to_dot(self) -> str:
        """Graphviz text, with a colour for each back end. An arrow that changes back end is bold."""
        boxes = {box: f"n{number}" for number, box in enumerate(dict.fromkeys(b for a in self._arrows for b in a))}
        backends = list(dict.fromkeys(each.backend for each in self.nodes))
        lines = ["digraph placement {", "  node [shape=box, style=filled]"]
        for (name, operator, backend), box in boxes.items():
            colour = "white" if backend == HOST else _COLOURS[backends.index(backend) % len(_COLOURS)]
            label = "\\n".join(map(_escaped, (name, f"{operator}, {backend}")))
            lines.append(f'  {box} [label="{label}", fillcolor={colour}]')
        lines += [f"  {boxes[a]} -> {boxes[b]}{' [style=bold]' * (a[2] != b[2])}" for a, b in self._arrows]
        return "\n".join([*lines, "}", ""])


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;").replace("\n", " ")


def placement_of(
    graph: Graph,
    chosen: Mapping[Value, Backend | None],
    refusals: Mapping[Value, list[str]],
    segments: Sequence[Segment],
    ends: Mapping[int, tuple[list[End], list[End]]],
) -> Placement:
    """Where each of the file's nodes runs and which tensors are copied, by the file's names rather than our nodes."""
    boxes: dict[Value, _Box] = {value: (name, "input", HOST) for name, value in graph.inputs.items()}
    reasons: dict[_Box, list[str]] = {}
    for node, backend in chosen.items():
        for origin in reversed(origins_of(node)):
            boxes[node] = (origin.name, origin.operator, HOST if backend is None else backend.name)
            if backend is not None:
                reasons.setdefault(boxes[node], []).extend(refusals[node])
    arrows = [(boxes[source], boxes[node]) for node in chosen for source in node.inputs if source in boxes]
    arrows += [
        (boxes[value], (name, "output", HOST))
        for name, value in graph.outputs.items()
        if not isinstance(value.op, DataSize)
    ]
    copies = []
    for number, (inputs, outputs) in ends.items():
        part = segments[number]
        assert part.backend is not None
        device = part.backend.name
        for values, own, source, destination in (
            (part.inputs, inputs, HOST, device),
            (part.outputs, outputs, device, HOST),
        ):
            moved = (value for value, end in zip(values, own) if end.is_copied)
            copies += [Copy(tensor=boxes[value][0], source=source, destination=destination) for value in moved]
    nodes = (
        PlacedNode(node=name, operator=operator, backend=backend, refusals=tuple(dict.fromkeys(own)))
        for (name, operator, backend), own in reasons.items()
    )
    return Placement(tuple(nodes), tuple(copies), tuple(dict.fromkeys((a, b) for a, b in arrows if a != b)))


def joined(parts: Iterable[Placement]) -> Placement:
    listed = list(parts)
    return Placement(
        tuple(dict.fromkeys(node for part in listed for node in part.nodes)),
        tuple(copy for part in listed for copy in part.copies),
        tuple(dict.fromkeys(arrow for part in listed for arrow in part._arrows)),
    )
