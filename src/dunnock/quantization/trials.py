"""Tries each layer in 8 bits by itself."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dunnock.ir.dims import Sizes
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.types import FLOAT32, FLOAT64, UINT8, TensorType
from dunnock.ir.values import Value, cast
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.primitives.sources import Input
from dunnock.quantization.differences import relative_error
from dunnock.quantization.layers import Layer
from dunnock.quantization.measuring import Arrays, best_seconds, compile_graph, stored_bytes
from dunnock.quantization.regions import Regions
from dunnock.quantization.rewriting import GraphQuantizer, recomputed, round_trip

_SECONDS_A_LAYER = 0.02


def layer_errors(quantizer: GraphQuantizer, regions: Regions, batches: Sequence[Arrays]) -> dict[Layer, float]:
    """The relative error of each layer's result, given the float model's input to it."""
    energies: list[Value] = []
    for layer in regions.layers:
        source = round_trip(layer.source, quantizer.quantization(layer.source, regions))
        result = quantizer.alone(layer, source, regions)
        if layer.result in regions.results:
            result = round_trip(result, quantizer.quantization(layer.result, regions))
        energies += [_energy(result - layer.result), _energy(layer.result)]
    outputs = {str(index): energy for index, energy in enumerate(energies)}
    session = compile_graph(Graph(quantizer.graph.inputs, outputs), None)
    sums = np.sum([[array.item() for array in session.run(batch).values()] for batch in batches], axis=0)
    return {layer: relative_error(*pair) for layer, pair in zip(regions.layers, sums.reshape(-1, 2).tolist())}


def _energy(x: Value) -> Value:
    wide = cast(x, FLOAT64)
    return reduce("add", wide * wide, range(x.rank))


def layer_bytes(quantizer: GraphQuantizer, regions: Regions, layer: Layer) -> int:
    return stored_bytes(ancestry([quantizer.alone(layer, layer.source, regions)], stop=[layer.source]))


def layer_seconds(quantizer: GraphQuantizer, regions: Regions, layer: Layer, sizes: Sizes) -> tuple[float, float]:
    """In float and in 8 bits. A layer that follows a float one pays for rounding its input."""
    shape = sizes.shape(layer.source.shape)
    quantization = quantizer.quantization(layer.source, regions)
    levels = np.random.default_rng(0).integers(0, 256, shape, UINT8)
    reals = ((levels - np.asarray(quantization.zero_point)) * quantization.scale).astype(FLOAT32)

    x = Input("x", TensorType(FLOAT32, shape))()
    before = _bound(Graph({"x": x}, {"y": recomputed(layer.result, layer.source, x)}), sizes)
    if is_stored := layer.source in regions.results:
        x = Input("x", TensorType(UINT8, shape, quantization))()
    result = quantizer.alone(layer, Dequantize(quantization)(x) if is_stored else round_trip(x, quantization), regions)
    if layer.result in regions.results:
        result = Quantize(UINT8, quantizer.quantization(layer.result, regions))(result)
    after = _bound(Graph({"x": x}, {"y": result}), sizes)
    return best_seconds((before, {"x": reals}), (after, {"x": levels if is_stored else reals}), _SECONDS_A_LAYER)


def _bound(graph: Graph, sizes: Sizes) -> Graph:
    """With numbers for extents: cut out of its model, a layer has no inputs that would give them."""
    return graph.mapped(lambda node, copy: sizes.bind(node.op)(*copy.inputs) if node.inputs else None)
