"""The graph: named inputs and outputs, and the values between them in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Expr
from dunnock.ir.values import Value

CopyRule = Callable[[Value, Value], Value | None]
"""Given a node and its copy over the new inputs: what takes the node's place, or None for that copy."""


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


def copied(
    nodes: Iterable[Value], replacements: Mapping[Value, Value] | None = None, rule: CopyRule | None = None
) -> dict[Value, Value]:
    """What stands for each of `nodes`, which come inputs first. An input that is not among them stands for itself.

    The keys of `replacements` give way to their values, and `rule` sees every other node. A copy keeps its node's type,
    so a rule that changes types must build the readers anew. Unlike a `Rewriter`, this merges no equal nodes.
    """
    copies = dict(replacements or {})
    for node in nodes:
        if node not in copies:
            copy = node.with_inputs(tuple(copies.get(source, source) for source in node.inputs))
            copies[node] = copy if rule is None else rule(node, copy) or copy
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

    def with_ends(self, copies: Mapping[Value, Value]) -> Graph:
        """The graph between what stands for this one's inputs and outputs in `copies`."""
        inputs = {name: copies.get(value, value) for name, value in self.inputs.items()}
        return Graph(inputs, {name: copies[value] for name, value in self.outputs.items()})

    def mapped(self, rule: CopyRule | None = None, replacements: Mapping[Value, Value] | None = None) -> Graph:
        """The graph with every node `copied`, even the inputs that nothing reads."""
        return self.with_ends(copied([*self.inputs.values(), *self.nodes], replacements, rule))

    def use_counts(self) -> Counter[Value]:
        """How many nodes read each value. Being an output counts as a reader."""
        return Counter([*self.outputs.values(), *(source for node in self.nodes for source in set(node.inputs))])


def with_sizes(graph: Graph, sizes: Mapping[str, Dim]) -> Graph:
    """The graph with some of its named dimensions replaced."""
    return map_extents(graph, partial(dims.substitute, sizes=sizes))


def map_extents(graph: Graph, change: Callable[[Expr], Dim]) -> Graph:
    def resize(node: Value, copy: Value) -> Value | None:
        op = dims.map_dims(node.op, change)
        if op == node.op and not node.inputs:
            return None
        resized = op(*copy.inputs)
        resized.origins = node.origins
        return resized

    return graph.mapped(resize)
