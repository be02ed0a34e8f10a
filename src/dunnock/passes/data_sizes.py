"""Readies the extents that data decides for running: each is found before any node that mentions it."""

from __future__ import annotations

from collections.abc import Iterable

from dunnock.ir.dims import Sizes
from dunnock.ir.graph import Graph
from dunnock.ir.values import Extents, Value
from dunnock.ops.control import DataSize, WithSizes, sizes_named
from dunnock.passes.rewrite import Rewriter


def definitions_of(graph: Graph) -> dict[str, Value]:
    return {node.op.name: node for node in graph.nodes if isinstance(node.op, DataSize)}


def at_bounds(nodes: Iterable[Value], sizes: Sizes) -> Sizes:
    """`sizes`, with each that these nodes define at its bound, or at 0 where it has none. Inputs come first."""
    symbols = dict(sizes.symbols)
    for op in (node.op for node in nodes if isinstance(node.op, DataSize)):
        symbols[op.name] = 0 if op.bound is None else Sizes(symbols)(op.bound)
    return Sizes(symbols)


def lift_definitions(graph: Graph) -> Graph:
    """Each `DataSize` becomes a further output, so that no `WithSizes` need stand between nodes that could fuse."""
    if not any(isinstance(node.op, DataSize | WithSizes) for node in graph.nodes):
        return graph
    definitions = definitions_of(graph)
    lifted = graph.with_outputs(graph.outputs | {f"(size {name})": node for name, node in definitions.items()})
    return Rewriter(lifted).apply([lambda node: node.inputs[0] if isinstance(node.op, WithSizes) else None])


def order_definitions(graph: Graph) -> Graph:
    """Updates in place wait for every size too, since a run that outgrows its memory begins again."""
    if not (definitions := definitions_of(graph)):
        return graph
    after = dict(graph.after)
    updated = {graph.outputs[name] for name in graph.updates}
    for node in graph.nodes:
        # Extents belong to no stage, so what reads them waits in their place.
        named = sizes_named(node).union(*(sizes_named(x) for x in node.inputs if isinstance(x.op, Extents)))
        earlier = [definition for name, definition in definitions.items() if name in named or node in updated]
        after[node] = [*after.get(node, ()), *earlier]
    return Graph(graph.inputs, graph.outputs, after=after)
