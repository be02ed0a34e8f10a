"""Gives the constants of a rewritten graph the names of the weights that they were made from."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container

from dunnock.ir.errors import Origin
from dunnock.ir.graph import Graph
from dunnock.ir.types import Array
from dunnock.ir.values import Constant, Value
from dunnock.ops.composites.normalization import BatchNorm
from dunnock.ops.composites.quantization import Dequantize
from dunnock.ops.primitives.sources import Input


def name_constants(graph: Graph, original: Graph, spared: Container[Value] = ()) -> tuple[Graph, dict[str, Array]]:
    """The graph with its weights named, and those weights. Unnamed scalars stay unnamed, as do those `spared`."""
    read_by = _weights_by_reader(original)
    reserved = {node.op.name for node in original.nodes if isinstance(node.op, Constant)}
    reserved |= {*graph.inputs, *graph.outputs}
    weights: dict[str, Array] = {}
    renamed: dict[Value, Value] = {}

    def named(source: Value, reader: Value | None) -> Value:
        if not isinstance(source.op, Constant):
            return source
        if source in renamed:
            return renamed[source]
        data, name = source.op.data, source.op.name
        origins = reader.origins if reader else ()
        if name is None and (source in spared or (data.size <= 1 and data.dtype.kind == "f")):
            return source
        if name is None:
            is_real = data.dtype.kind == "f" or (reader is not None and isinstance(reader.op, Dequantize))
            sized = (op for origin in origins for op in read_by[origin] if op.data.size == data.size)
            fitting = (op.name for op in sized if is_real or op.data.dtype.kind != "f")
            name = next((name for name in fitting if name not in weights), None)
        if name is None and data.size <= 1:
            return source
        if name is None or name in weights:
            part = "bias" if data.shape[-1:] == (data.size,) else "weight"
            name = _unused(name or f"{origins[0].name if origins else 'output'}.{part}", reserved | weights.keys())
        weights[name] = data
        renamed[source] = Constant(data, name)()
        return renamed[source]

    # A constant is named when its first reader is met, since that reader's origin says which weight it was.
    graph = graph.mapped(lambda _, copy: copy.with_inputs(tuple(named(source, copy) for source in copy.inputs)))
    return graph.with_outputs({name: named(value, None) for name, value in graph.outputs.items()}), weights


def _weights_by_reader(graph: Graph) -> defaultdict[Origin, list[Constant]]:
    """The named weights that each node of the file reads, through whatever reshapes or casts them first."""
    behind: dict[Value, list[Constant]] = {}
    read_by: defaultdict[Origin, list[Constant]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Constant):
            behind[node] = [node.op] if node.op.name is not None else []
        elif not isinstance(node.op, Input) and all(source in behind for source in node.inputs):
            behind[node] = list(dict.fromkeys(op for source in node.inputs for op in behind[source]))
        else:
            # Of a folded batch norm, what is left to name is the bias.
            sources = node.inputs[2:3] if isinstance(node.op, BatchNorm) else node.inputs
            for origin in node.origins:
                read_by[origin] += [op for source in sources for op in behind.get(source, ())]
    return read_by


def _unused(stem: str, taken: Container[str | None]) -> str:
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)
