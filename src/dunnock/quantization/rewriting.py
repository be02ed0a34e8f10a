"""Writes layers and the steps between them as float operators between `Dequantize` and `Quantize`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dunnock.ir.graph import Graph, ancestry, copied
from dunnock.ir.types import UINT8, Quantization
from dunnock.ir.values import Constant, Elementwise, Op, Value, data_of
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.quantization.layers import Layer
from dunnock.quantization.ranges import Histogram, choose_quantization
from dunnock.quantization.regions import Regions, plan_regions
from dunnock.quantization.weights import Integers, quantize_parameters


class GraphQuantizer:
    """Quantises any choice of a calibrated graph's layers."""

    def __init__(self, graph: Graph, histograms: Mapping[Value, Histogram]) -> None:
        self.graph = graph
        self._histograms = histograms
        self._ranges: dict[frozenset[Value], Quantization] = {}
        self._parameters: dict[tuple[Layer, Quantization], tuple[Value, Value | None]] = {}
        self._constants: dict[tuple[Value, Quantization], Value] = {}

    def regions(self, layers: Sequence[Layer]) -> Regions:
        reaches = {tensor: max(-seen.low, seen.high) for tensor, seen in self._histograms.items()}
        return plan_regions(self.graph, layers, reaches)

    def quantization(self, tensor: Value, regions: Regions) -> Quantization:
        group = regions.groups[tensor]
        if (key := frozenset(group)) not in self._ranges:
            self._ranges[key] = choose_quantization([self._histograms[member] for member in group])
        return self._ranges[key]

    def whole(self, layers: Sequence[Layer], graph: Graph | None = None) -> Graph:
        """`graph` may name other tensors of the calibrated one as the outputs."""
        graph = graph or self.graph
        regions = self.regions(layers)
        by_end = {layer.biased: layer for layer in layers}
        rounded: dict[Value, Value] = {}

        def quantize(node: Value, copy: Value) -> Value:
            if layer := by_end.get(node):
                copy = self._product(layer, rounded[layer.source], regions)
            elif node in regions.readers:
                copy = copy.with_inputs(tuple(rounded.get(old, new) for old, new in zip(node.inputs, copy.inputs)))
            if node in regions.groups:
                rounded[node] = round_trip(copy, self.quantization(node, regions))
            return rounded[node] if node in regions.results else copy

        return graph.with_outputs(graph.mapped(quantize).outputs)

    def alone(self, layer: Layer, source: Value, regions: Regions) -> Value:
        """One layer as `regions` has it, on another float `source`. Its result is not yet rounded."""
        biased = self._product(layer, source, regions)
        return recomputed(layer.result, layer.biased, biased)

    def _product(self, layer: Layer, source: Value, regions: Regions) -> Value:
        key = layer, self.quantization(layer.source, regions)
        if key not in self._parameters:
            self._parameters[key] = self._quantize_parameters(*key)
        weights, bias = self._parameters[key]
        product = layer.product.with_inputs((source, weights))
        return product if bias is None else _made_for(layer.biased, Elementwise("add"), product, bias)

    def _quantize_parameters(self, layer: Layer, source: Quantization) -> tuple[Value, Value | None]:
        data = data_of(layer.weights)
        assert data is not None and isinstance(source.scale, float)
        weights, bias = quantize_parameters(data, None if layer.bias is None else data_of(layer.bias), source.scale)
        stored = self._constant(layer.weights, weights, layer.product)
        return stored, None if bias is None or layer.bias is None else self._constant(layer.bias, bias, layer.biased)

    def _constant(self, original: Value, integers: Integers, reader: Value) -> Value:
        """Layers that shared float weights share the integer ones too."""
        assert isinstance(original.op, Constant)
        if (key := (original, integers.quantization)) not in self._constants:
            stored = Constant(integers.data, original.op.name)()
            self._constants[key] = _made_for(reader, Dequantize(integers.quantization), stored)
        return self._constants[key]


def round_trip(x: Value, quantization: Quantization) -> Value:
    return _made_for(x, Dequantize(quantization), _made_for(x, Quantize(UINT8, quantization), x))


def recomputed(result: Value, old: Value, new: Value) -> Value:
    """`result`, with `new` in the place of `old`."""
    return copied(ancestry([result], stop=[old]), {old: new})[result]


def _made_for(original: Value, op: Op, *inputs: Value) -> Value:
    node = op(*inputs)
    node.origins = original.origins
    return node
