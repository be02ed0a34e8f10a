"""Refuses a file that would be too large or too deep once its functions were expanded."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import ModelProto, NodeProto

from dunnock.formats.onnx.wiring import subgraphs_of
from dunnock.ir.limits import DEEPEST_NESTING, MOST_NODES, beyond


def check_extent(model: ModelProto) -> None:
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    count = 0

    def visit(nodes: Iterable[NodeProto], depth: int) -> None:
        nonlocal count
        if depth > DEEPEST_NESTING:
            raise beyond("the model's branches, loops and functions are nested deeper", DEEPEST_NESTING)
        for node in nodes:
            if (count := count + 1) > MOST_NODES:
                raise beyond("with its functions expanded, the model has more nodes", MOST_NODES)
            if function := functions.get((node.domain, node.op_type, node.overload)):
                visit(function.node, depth + 1)
            for _, graph in subgraphs_of(node):
                visit(graph.node, depth + 1)

    visit(model.graph.node, 0)
