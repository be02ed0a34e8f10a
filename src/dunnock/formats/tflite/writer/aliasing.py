"""Keeps LiteRT's memory planner from overwriting a tensor that is still needed.

It lets an operator work in its input's memory if that input and the memory's first owner each have one reader. A tensor
between the two that has several readers is passed over, and so lost.
"""

from __future__ import annotations

from dunnock.formats.tflite.writer.builtin import Builtin, is_builtin, vector
from dunnock.ir.graph import Graph
from dunnock.ir.values import Value

_VIEWS = ("RESHAPE", "BITCAST")
_IN_PLACE = ("ADD", "SUB", "MUL", "DIV", "SOFTMAX", "DYNAMIC_UPDATE_SLICE")


def with_safe_aliasing(graph: Graph) -> Graph:
    uses = graph.use_counts()
    overwritten: set[Value] = set()
    for node in reversed(graph.nodes):
        if is_builtin(node, *_IN_PLACE) or (node in overwritten and is_builtin(node, *_VIEWS)):
            overwritten.update(x for x in node.inputs if uses[x] == 1 and x.type.nbytes == node.type.nbytes)

    def copy_first(node: Value, copy: Value) -> Value | None:
        if node not in overwritten or not is_builtin(node, *_VIEWS):
            return None
        source = node.inputs[0]
        if uses[source] == 1 or not is_builtin(source, *_VIEWS, *_IN_PLACE) or source.type.size == 1:
            return None
        whole = Builtin("SLICE", (), (source.type,))(copy.inputs[0], *(vector([n] * source.rank) for n in (0, -1)))
        return copy.with_inputs((whole, *copy.inputs[1:]))

    return graph.mapped(copy_first)
