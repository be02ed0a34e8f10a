"""The graph: named inputs and outputs, and the values between them in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.values import Value


def ancestry(
    roots: Iterable[Value], stop: Container[Value] = (), after: Mapping[Value, Sequence[Value]] | None = None
) -> list[Value]:
    """`roots` and all that they need, inputs first, leaving out `stop` and whatever lies only behind it.

    The deepest input is visited first, so that the others are not held in memory while it is computed. `after`
    names further nodes that must come before a node.
    """
    ordered: list[Value] = []
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            ordered.append(value)
        elif value not in seen and value not in stop:
            seen.add(value)
            stack.append((value, True))
            deepest_first = sorted((*value.inputs, *(after or {}).get(value, ())), key=lambda source: -source.depth)
            stack.extend((source, False) for source in reversed(deepest_first))
    return ordered


def copied(nodes: Iterable[Value], replacements: Mapping[Value, Value]) -> dict[Value, Value]:
    """Each of `nodes`, inputs first, with each key of `replacements` giving way to a value of the same type."""
    copies = dict(replacements)
    for node in nodes:
        if node not in copies:
            copies[node] = node.with_inputs(tuple(copies[source] for source in node.inputs))
    return copies


class Graph:
    """Named inputs and outputs. `nodes` holds only what the outputs need, so dead code never appears.

    `updates` maps an output to the input whose memory it is written into. `passes.ordering` makes that safe. It is read
    from the inputs themselves, so a pass that builds a new graph has no way to leave it behind.
    """

    def __init__(
        self,
        inputs: Mapping[str, Value],
        outputs: Mapping[str, Value],
        *,
        after: Mapping[Value, Sequence[Value]] | None = None,
    ) -> None:
        # First, so that pickle meets every node after its inputs and does not recurse.
        self.nodes = ancestry(outputs.values(), after=after)
        self.inputs = dict(inputs)
        self.outputs = dict(outputs)
        self.updates = {output: name for name, value in inputs.items() if (output := value.op.updated_by()) is not None}
        assert self.updates.keys() <= self.outputs.keys(), "an update was dropped"
        self.after = dict(after or {})

    def with_outputs(self, outputs: Mapping[str, Value]) -> Graph:
        return Graph(self.inputs, outputs)

    def use_counts(self) -> Counter[Value]:
        """How many nodes read each value. Being an output counts as a reader."""
        return Counter([*self.outputs.values(), *(source for node in self.nodes for source in set(node.inputs))])


def with_sizes(graph: Graph, sizes: Mapping[str, Dim]) -> Graph:
    """The graph with some of its named dimensions replaced."""
    copies: dict[Value, Value] = {}
    for node in [*graph.inputs.values(), *graph.nodes]:
        if node not in copies:
            op = dims.map_dims(node.op, partial(dims.substitute, sizes=sizes))
            copies[node] = node if op == node.op and not node.inputs else op(*(copies[x] for x in node.inputs))
            copies[node].origins = node.origins
    inputs, outputs = ({name: copies[value] for name, value in end.items()} for end in (graph.inputs, graph.outputs))
    return Graph(inputs, outputs)
