"""Tries each layer in 8 bits by itself."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from dunnock.api.progress import ProgressBar
from dunnock.ir import dims
from dunnock.ir.dims import Sizes
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.types import FLOAT32, FLOAT64, UINT8, TensorType
from dunnock.ir.values import Value, cast
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.primitives.sources import Input
from dunnock.quantization.differences import relative_error
from dunnock.quantization.layers import Layer
from dunnock.quantization.measuring import Arrays, OutputError, Trial, best_seconds, compile_graph, stored_bytes
from dunnock.quantization.regions import Regions
from dunnock.quantization.rewriting import GraphQuantizer, recomputed, round_trip
from dunnock.quantization.selections import after_selections

_SECONDS_A_LAYER = 0.02


class LayerNoise:
    """What each layer adds to its result in 8 bits, given the float model's input to it."""

    def __init__(self, quantizer: GraphQuantizer, regions: Regions) -> None:
        self._layers = regions.layers
        outputs: list[Value] = []
        for layer in regions.layers:
            source = round_trip(layer.source, quantizer.quantization(layer.source, regions))
            result = quantizer.alone(layer, source, regions)
            if layer.result in regions.results:
                result = round_trip(result, quantizer.quantization(layer.result, regions))
            wide = cast(layer.result, FLOAT64)
            outputs += [result - layer.result, reduce("add", wide * wide, range(wide.rank))]
        graph = Graph(quantizer.graph.inputs, {str(index): value for index, value in enumerate(outputs)})
        self._session = compile_graph(graph, None)

    def errors(self, batches: Iterable[Arrays]) -> dict[Layer, float]:
        """The relative error of each layer's result."""
        sums = np.zeros((len(self._layers), 2))
        for batch in batches:
            arrays = list(self._session.run(batch).values())
            sums[:, 0] += [np.einsum("i,i", noise.ravel(), noise.ravel(), dtype=FLOAT64) for noise in arrays[::2]]
            sums[:, 1] += [energy.item() for energy in arrays[1::2]]
        return {layer: relative_error(*pair) for layer, pair in zip(self._layers, sums.tolist())}

    def effects(
        self, judged: Graph, layers: Sequence[Layer], judge: OutputError, batches: int, bar: ProgressBar
    ) -> dict[Layer, float]:
        """The error of the outputs with each of `layers` alone in 8 bits, over the first so many batches.

        One float graph serves for all, since it takes each layer's noise as an input.
        """
        # A layer after a selection is not in the graph, and one whose size is data's may find another.
        reached = set(judged.nodes) - after_selections(judged)
        names = {layer: f"(noise {place})" for place, layer in enumerate(layers) if layer.result in reached}
        noises = {
            layer.result: Input(name, TensorType(FLOAT32, (dims.symbol(name),)))() for layer, name in names.items()
        }

        def disturb(node: Value, copy: Value) -> Value | None:
            return copy + reshape(noises[node], node.shape) if node in noises else None

        inputs = judged.inputs | {name: noises[layer.result] for layer, name in names.items()}
        session = compile_graph(Graph(inputs, judged.mapped(disturb).outputs), None)
        trials = {layer: Trial(judge) for layer in names}
        bar.start("Trying layers in the model", batches * len(trials), 0)
        for batch, expected, tags in itertools.islice(judge.expectations(), batches):
            found = dict(zip(self._layers, list(self._session.run(batch).values())[::2]))
            silence = np.zeros(max((found[layer].size for layer in names), default=0), FLOAT32)
            quiet = {**batch, **{name: silence[: found[layer].size] for layer, name in names.items()}}
            for layer, trial in trials.items():
                trial.add(session, quiet | {names[layer]: found[layer].ravel()}, expected, tags)
                bar.advance(1, "")
        return {layer: trial.error() for layer, trial in trials.items()}


def layer_bytes(quantizer: GraphQuantizer, regions: Regions, layer: Layer) -> int:
    return stored_bytes(ancestry([quantizer.alone(layer, layer.source, regions)], stop=[layer.source]))


def work_of(layer: Layer, regions: Regions, sizes: Sizes) -> Hashable:
    """Equal for layers that differ only in their numbers, and so take the same time."""
    nodes = ancestry([layer.result], stop=[layer.source])
    steps = tuple((node.op if node.inputs else None, sizes.shape(node.shape)) for node in nodes)
    return steps, sizes.shape(layer.source.shape), layer.source in regions.results, layer.result in regions.results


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
