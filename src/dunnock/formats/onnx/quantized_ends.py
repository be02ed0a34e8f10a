"""Which inputs and outputs of an ONNX graph are quantised. The file says so only through its nodes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from dunnock.ir.graph import Graph, ancestry, copied
from dunnock.ir.types import Quantization
from dunnock.ir.values import Value
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.primitives.movement import Concat, Reshape, Transpose
from dunnock.ops.primitives.sources import Input


def mark_quantized_ends(graph: Graph, tensors: dict[str, Value]) -> tuple[Graph, dict[str, Value]]:
    """An input gets the parameters that all its dequantisations share, and an output keeps only those that hold."""
    readings: dict[Value, set[Quantization]] = defaultdict(set)
    for node in graph.nodes:
        if isinstance(node.op, Dequantize):
            source, quantization = node.inputs[0], node.op.quantization
            while quantization.axis is None and isinstance(source.op, Reshape | Transpose):
                source = source.inputs[0]
            if isinstance(source.op, Input):
                readings[source].add(quantization)
    if not readings and not any(value.type.quantization for value in graph.outputs.values()):
        return graph, tensors
    marked = {
        value: Input(name, replace(value.type, quantization=next(iter(readings[value]))))()
        for name, value in graph.inputs.items()
        if len(readings[value]) == 1
    }
    nodes = ancestry([*graph.outputs.values(), *tensors.values()])
    copies = copied(nodes, marked, lambda _, copy: _without_stale_parameters(copy))
    return graph.with_ends(copies), {name: copies[value] for name, value in tensors.items()}


def _without_stale_parameters(node: Value) -> Value:
    """A type inherits the first input's parameters, though their axis may have moved or the other inputs differ."""
    inherited = node.type.quantization
    if inherited is None or isinstance(node.op, Quantize):
        return node
    sources = node.inputs if isinstance(node.op, Concat) else node.inputs[:1]
    if inherited.axis is None and all(source.type.quantization == inherited for source in sources):
        return node
    copy = Value(node.op, node.inputs, replace(node.type, quantization=None), node.requirements)
    copy.origins = node.origins
    return copy
