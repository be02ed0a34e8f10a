"""Refuses a file that would be too large or too deep once its functions were expanded."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto

from dunnock.formats.onnx.inlining import Functions
from dunnock.ir.limits import DEEPEST_NESTING, MOST_NODES, beyond

_Graphs: TypeAlias = "dict[str, tuple[GraphProto, _Graphs]]"
"""The attributes that are graphs, each with those that its own nodes may refer to."""


def _graphs_among(attributes: Iterable[AttributeProto], given: _Graphs) -> _Graphs:
    graphs: _Graphs = {}
    for attribute in attributes:
        if attribute.ref_attr_name and attribute.ref_attr_name in given:
            graphs[attribute.name] = given[attribute.ref_attr_name]
        elif attribute.HasField("g"):
            graphs[attribute.name] = attribute.g, given
    return graphs


def check_extent(model: ModelProto) -> None:
    functions = Functions(model)
    count = 0

    def visit(nodes: Iterable[NodeProto], given: _Graphs, depth: int) -> None:
        nonlocal count
        if depth > DEEPEST_NESTING:
            raise beyond("the model's branches, loops and functions are nested deeper", DEEPEST_NESTING)
        for node in nodes:
            if (count := count + 1) > MOST_NODES:
                raise beyond("with its functions expanded, the model has more nodes", MOST_NODES)
            graphs = _graphs_among(node.attribute, given)
            if function := functions.called_by(node):
                bound: _Graphs = {}
                bound.update(_graphs_among(function.attribute_proto, bound) | graphs)
                visit(function.node, bound, depth + 1)
            for graph, outer in graphs.values():
                visit(graph.node, outer, depth + 1)

    visit(model.graph.node, {}, 0)
