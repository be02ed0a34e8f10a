"""Finds the layers of a graph: each a product, with the bias and the clamps that follow it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from dunnock.ir.errors import Origin
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Value, data_of, is_call, scalar_of
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul


@dataclass(frozen=True, eq=False)
class Layer:
    """`biased` adds the constant `bias` to `product`, or is `product` itself. `result` is the last clamp after it."""

    product: Value
    bias: Value | None
    biased: Value
    result: Value

    @property
    def source(self) -> Value:
        return self.product.inputs[0]

    @property
    def weights(self) -> Value:
        return self.product.inputs[1]

    @property
    def origin(self) -> Origin:
        return self.product.origin or Origin("", type(self.product.op).__name__)


class Readers:
    """Follows a value forward, for as long as one node alone reads it."""

    def __init__(self, graph: Graph) -> None:
        self._outputs = set(graph.outputs.values())
        self._readers: defaultdict[Value, list[Value]] = defaultdict(list)
        for node in graph.nodes:
            for source in node.inputs:
                self._readers[source].append(node)

    def only(self, value: Value) -> Value | None:
        readers = self._readers[value]
        return readers[0] if len(readers) == 1 and value not in self._outputs else None

    def after_clamps(self, value: Value) -> Value:
        while (reader := self.only(value)) is not None and clamped_by(reader) is value:
            value = reader
        return value


def clamped_by(node: Value) -> Value | None:
    """The tensor that `node` holds above or below a number, if it is such a node."""
    if is_call(node, "maximum") or is_call(node, "minimum"):
        for tensor, bound in (node.inputs, node.inputs[::-1]):
            if scalar_of(bound) is not None and tensor.shape == node.shape:
                return tensor
    return None


def find_layers(graph: Graph) -> list[Layer]:
    readers, layers = Readers(graph), []
    for product in (node for node in graph.nodes if isinstance(node.op, Conv | MatMul)):
        reader = readers.only(product)
        bias = None if reader is None else _bias_added_by(reader, product)
        biased = product if reader is None or bias is None else reader
        layers.append(Layer(product, bias, biased, readers.after_clamps(biased)))
    return layers


def _bias_added_by(node: Value, product: Value) -> Value | None:
    if not is_call(node, "add") or node.shape != product.shape:
        return None
    other = node.inputs[node.inputs[0] is product]
    data = data_of(other)
    is_per_channel = data is not None and all(extent == 1 for extent in data.shape[:-1]) and np.isfinite(data).all()
    return other if is_per_channel else None


def why_unsuitable(layer: Layer) -> str | None:
    weights = data_of(layer.weights)
    if layer.product.dtype != FLOAT32:
        return f"it works in {layer.product.dtype}, and only float32 is quantised"
    if weights is None:
        return "its right operand is not a constant"
    if isinstance(layer.product.op, MatMul) and weights.ndim != 2:
        return "its weights are a stack of matrices"
    if not weights.size or not np.isfinite(weights).all():
        return "its weights are empty, or hold NaN or infinity"
    return None
