"""Orders a graph so that an input which is updated in place has first been read by all that want its old value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from dunnock.ir.graph import Graph
from dunnock.ir.values import Value
from dunnock.ops.primitives.backward import OptimizationBarrier
from dunnock.ops.primitives.movement import BroadcastTo, Reshape, Slice, Transpose
from dunnock.ops.primitives.sources import Input, State


def with_updates(graph: Graph, updates: Mapping[str, str]) -> Graph:
    """The graph in which just these outputs are written into these inputs."""
    if updates == graph.updates:
        return graph
    writers = {name: output for output, name in updates.items()}
    inputs = {
        name: (State(name, value.type, writers[name]) if name in writers else Input(name, value.type))()
        for name, value in graph.inputs.items()
    }
    for name, value in inputs.items():
        value.origins, value.labels = graph.inputs[name].origins, graph.inputs[name].labels
    return graph.mapped(replacements=dict(zip(graph.inputs.values(), inputs.values())))


def _old_readers(graph: Graph) -> dict[Value, list[Value]]:
    """For each updated input, the nodes that read it, or read what a back end may hold as a view of it."""
    viewed = {graph.inputs[name]: graph.inputs[name] for name in graph.updates.values()}
    readers: dict[Value, list[Value]] = defaultdict(list)
    for node in graph.nodes:
        for original in dict.fromkeys(viewed[source] for source in node.inputs if source in viewed):
            readers[original].append(node)
            if isinstance(node.op, OptimizationBarrier | BroadcastTo | Reshape | Slice | Transpose):
                viewed[node] = original
    return readers


def order_updates(graph: Graph) -> Graph:
    if not graph.updates:
        return graph
    readers, outputs = _old_readers(graph), dict(graph.outputs)
    writers = {graph.outputs[output]: output for output in graph.updates}
    for output, name in graph.updates.items():
        for reader in readers[graph.inputs[name]]:
            # Two updates that each read the other's old value could not both go first, so they wait in copies.
            if reader in writers and reader not in (graph.outputs[output], *graph.outputs[output].inputs):
                outputs[writers[reader]] = Reshape(reader.shape)(reader)
    after = {
        outputs[output]: [reader for reader in readers[graph.inputs[name]] if reader is not outputs[output]]
        for output, name in graph.updates.items()
    }
    ordered = Graph(graph.inputs, outputs, after=after)
    place = {node: number for number, node in enumerate(ordered.nodes)}
    assert all(place[early] < place[node] for node in place for early in (*node.inputs, *after.get(node, ())))
    return ordered
