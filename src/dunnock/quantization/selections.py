"""Finds what to judge a model by when it ends in a choice among its own results, as a detector does.

The least error can add a box to such a list, or swap two. Its rows then cannot be compared, while the boxes and scores
that they were chosen from still can.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.types import kind_of
from dunnock.ir.values import Value
from dunnock.ops.composites.detection import DetectionPostProcess
from dunnock.ops.control import DataSize
from dunnock.ops.primitives.nms import NonMaxSuppression
from dunnock.ops.primitives.sorting import ArgSort
from dunnock.quantization.layers import Layer

_SELECTIONS = (NonMaxSuppression, DetectionPostProcess, DataSize)


def before_selections(graph: Graph, layers: Iterable[Layer], states: Collection[str]) -> Graph:
    """The graph with each output that follows a selection replaced by the float tensors that lead into it."""
    inexact = _descendants(graph, {layer.product for layer in layers})
    selections = {node for node in inexact if isinstance(node.op, _SELECTIONS)}
    selections |= {node for node in ancestry(selections) if node in inexact and isinstance(node.op, ArgSort)}
    selected = _descendants(graph, selections)
    outputs = {name: value for name, value in graph.outputs.items() if name in states or value not in selected}

    needed = {value for name, value in graph.outputs.items() if name not in outputs}
    for number, node in reversed(list(enumerate(graph.nodes))):
        if node in needed and node in inexact:
            if node in selected or kind_of(node.dtype) != "f":
                needed.update(node.inputs)
            else:
                outputs[f"{number} before a selection"] = node
    return graph.with_outputs(outputs)


def after_selections(graph: Graph) -> set[Value]:
    return _descendants(graph, {node for node in graph.nodes if isinstance(node.op, _SELECTIONS)})


def _descendants(graph: Graph, roots: set[Value]) -> set[Value]:
    found = set(roots)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found
