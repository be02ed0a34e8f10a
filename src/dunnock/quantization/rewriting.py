"""Writes layers and the steps between them as float operators between `Dequantize` and `Quantize`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from dunnock.ir.graph import Graph, ancestry, copied
from dunnock.ir.types import INT8, UINT8, Quantization
from dunnock.ir.values import Constant, Elementwise, Op, Value, data_of, is_call
from dunnock.ops.composites.integer_gemm import SIGN_SHIFT
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.quantization.layers import Layer
from dunnock.quantization.ranges import Histogram, choose_quantization
from dunnock.quantization.regions import Reach, Regions, plan_regions
from dunnock.quantization.weights import Integers, quantize_parameters


class GraphQuantizer:
    """Quantises any choice of a calibrated graph's layers. `ends` are the inputs and outputs that become integers."""

    def __init__(
        self, graph: Graph, histograms: Mapping[Value, Histogram], reach: Reach, ends: Collection[Value]
    ) -> None:
        self.graph = graph
        self.reach = reach
        self._ends = ends
        self._histograms = histograms
        self._ranges: dict[tuple[Reach, frozenset[Value]], Quantization] = {}
        self._parameters: dict[tuple[Layer, Quantization], tuple[Value, Value | None]] = {}
        self._constants: dict[tuple[Value, Quantization], Value] = {}

    def regions(self, layers: Sequence[Layer]) -> Regions:
        reaches = {tensor: max(-seen.low, seen.high) for tensor, seen in self._histograms.items()}
        return plan_regions(self.graph, layers, reaches, self.reach, self._ends)

    def quantization(self, tensor: Value, regions: Regions) -> Quantization:
        group = regions.groups[tensor]
        if (key := (self.reach, frozenset(group))) not in self._ranges:
            histograms = [self._histograms[member] for member in group]
            # No sample shows what a user will feed in or look for, so an end's range is not cut short.
            clips = not any(member in self._ends or data_of(member) is not None for member in group)
            self._ranges[key] = self._settled_range(group) or choose_quantization(histograms, clips=clips)
        return self._ranges[key]

    def _settled_range(self, group: Sequence[Value]) -> Quantization | None:
        """The one that a member must have, if it holds the others."""
        low = min(self._histograms[member].low for member in group)
        high = max(self._histograms[member].high for member in group)
        for settled in filter(None, map(self._own_range, group)):
            assert isinstance(settled.scale, float) and isinstance(settled.zero_point, int)
            if low / settled.scale + settled.zero_point > -1 and high / settled.scale + settled.zero_point <= 256:
                return settled
        return None

    def _own_range(self, tensor: Value) -> Quantization | None:
        """That of a tensor which is stored already, or the only one in which an integer kernel gives it."""
        if isinstance(op := tensor.op, Dequantize):
            stored, zero_point = tensor.inputs[0].dtype, op.quantization.zero_point
            if stored in (INT8, UINT8) and isinstance(op.quantization.scale, float) and isinstance(zero_point, int):
                return replace(op.quantization, zero_point=zero_point + (SIGN_SHIFT if stored == INT8 else 0))
        if self.reach != Reach.FULL:
            return None
        if isinstance(op, Softmax) or is_call(tensor, "sigmoid"):
            return Quantization(scale=1 / 256)
        return Quantization(scale=1 / 128, zero_point=128) if is_call(tensor, "tanh") else None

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
                shared, own = self.quantization(node, regions), self._own_range(node)
                is_made_otherwise = own not in (None, shared) and node in regions.results
                rounded[node] = round_trip(round_trip(copy, own) if own and is_made_otherwise else copy, shared)
            return rounded[node] if node in regions.results or node in self._ends else copy

        copies = copied(graph.nodes, rule=quantize)
        return graph.with_outputs({name: copies[value] for name, value in graph.outputs.items()})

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
    if x.op == Dequantize(quantization) and x.inputs[0].dtype == UINT8:
        return x
    return _made_for(x, Dequantize(quantization), _made_for(x, Quantize(UINT8, quantization), x))


def recomputed(result: Value, old: Value, new: Value) -> Value:
    """`result`, with `new` in the place of `old`."""
    return copied(ancestry([result], stop=[old]), {old: new})[result]


def _made_for(original: Value, op: Op, *inputs: Value) -> Value:
    node = op(*inputs)
    node.origins = original.origins
    return node
