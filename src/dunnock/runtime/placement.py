"""Where a session's nodes run, in the names of the user's model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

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


Box = tuple[str, str, str]
"""A name, an operator, and a back end or the host."""


@dataclass(frozen=True)
class Placement:
    """A node that was folded away is not among `nodes`, and one whose parts were split is there for each back end."""

    nodes: tuple[PlacedNode, ...]
    copies: tuple[Copy, ...]
    _arrows: tuple[tuple[Box, Box], ...] = field(repr=False)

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


def joined(parts: Iterable[Placement]) -> Placement:
    listed = list(parts)
    return Placement(
        tuple(dict.fromkeys(node for part in listed for node in part.nodes)),
        tuple(copy for part in listed for copy in part.copies),
        tuple(dict.fromkeys(arrow for part in listed for arrow in part._arrows)),
    )
