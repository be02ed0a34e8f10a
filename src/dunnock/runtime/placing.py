"""Describes a partition as a `Placement`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dunnock.backends.devices import End
from dunnock.backends.protocol import Backend
from dunnock.ir.graph import Graph
from dunnock.ir.values import Value
from dunnock.ops.control import DataSize
from dunnock.runtime.partition import Segment, origins_of
from dunnock.runtime.placement import HOST, Box, Copy, PlacedNode, Placement


def placement_of(
    graph: Graph,
    chosen: Mapping[Value, Backend | None],
    refusals: Mapping[Value, list[str]],
    segments: Sequence[Segment],
    ends: Mapping[int, tuple[list[End], list[End]]],
) -> Placement:
    """Where each of the file's nodes runs and which tensors are copied, by the file's names rather than our nodes."""
    boxes: dict[Value, Box] = {value: (name, "input", HOST) for name, value in graph.inputs.items()}
    reasons: dict[Box, list[str]] = {}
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
