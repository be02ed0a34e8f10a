"""Which nodes of a file the outputs need, in what order, and what is wrong with the names that join them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from onnx import AttributeProto, GraphProto, NodeProto

from dunnock.formats.onnx.torch_scopes import torch_module_of
from dunnock.ir.errors import Origin, Problem

_EXPORT_AGAIN = "correct the model, or export it again"


def origin_of(node: NodeProto) -> Origin:
    return Origin(node.name or next(filter(None, node.output), node.op_type), node.op_type, torch_module_of(node))


def subgraphs_of(node: NodeProto) -> Iterator[tuple[str, GraphProto]]:
    return ((attribute.name, attribute.g) for attribute in node.attribute if attribute.type == AttributeProto.GRAPH)


def names_read_inside(node: NodeProto) -> Iterator[str]:
    """A branch or a loop body may read any name of the graph around it."""
    for _, graph in subgraphs_of(node):
        own = {entry.name for entry in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in (*inner.input, *names_read_inside(inner))]
        yield from (name for name in (*read, *(info.name for info in graph.output)) if name and name not in own)


class Wiring:
    """`nodes` are the needed ones, inputs first. `needed` holds the names that they and the outputs read."""

    def __init__(self, graph: GraphProto, outer: frozenset[str]) -> None:
        self.nodes: list[NodeProto] = []
        self.needed = {info.name for info in graph.output}
        self.problems: list[Problem] = []
        self._listed = list(graph.node)
        self._producers: dict[str, int] = {}
        self._given = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        self._given |= {tensor.values.name for tensor in graph.sparse_initializer}
        self._check_lists(graph)
        self._find_producers()
        self.defined = frozenset(self._given | self._producers.keys())
        self._given |= outer
        self._order([info.name for info in graph.output])

    def _report(self, cause: str, node: NodeProto | None = None) -> None:
        self.problems.append(Problem(cause=cause, remedy=_EXPORT_AGAIN).at(None if node is None else origin_of(node)))

    def _check_lists(self, graph: GraphProto) -> None:
        if not graph.output:
            self._report("the model has no outputs")
        for kind, entries in (("inputs", graph.input), ("weights", graph.initializer)):
            for name, count in Counter(entry.name for entry in entries).items():
                if count > 1:
                    self._report(f"{count} {kind} have the name {name!r}")

    def _find_producers(self) -> None:
        for position, node in enumerate(self._listed):
            for name in filter(None, node.output):
                if name in self._producers or name in self._given:
                    self._report(f"the name of its output, {name!r}, already belongs to another tensor", node)
                else:
                    self._producers[name] = position

    def _sources(self, node: NodeProto) -> list[int]:
        names = [*filter(None, node.input), *names_read_inside(node)]
        self.needed.update(names)
        for name in filter(None, node.input):
            if name not in self._producers and name not in self._given:
                self._report(f"it reads {name!r}, which no node, input or weight provides", node)
        return [self._producers[name] for name in names if name in self._producers]

    def _order(self, outputs: list[str]) -> None:
        for name in outputs:
            if name not in self._producers and name not in self._given:
                self._report(f"nothing produces the output {name!r}")
        finished: dict[int, bool] = {}
        stack = [(self._producers[name], False) for name in reversed(outputs) if name in self._producers]
        while stack:
            position, expanded = stack.pop()
            node = self._listed[position]
            if expanded:
                finished[position] = True
                self.nodes.append(node)
            elif position not in finished:
                finished[position] = False
                stack.append((position, True))
                stack.extend((source, False) for source in reversed(self._sources(node)))
            elif not finished[position]:
                self._report("it is part of a cycle: its input depends on its own output", node)
