"""`dunnock.quantize`."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from dunnock.api.model import Model, module_of
from dunnock.api.progress import ProgressBar
from dunnock.ir.errors import Origin, error, quoted
from dunnock.ir.graph import Graph, ancestry
from dunnock.ops.primitives.movement import Movement
from dunnock.passes.idioms import spell_out_idioms
from dunnock.passes.naming import name_constants
from dunnock.quantization.calibration import Batch, calibrate
from dunnock.quantization.choosing import Choice, choose_layers
from dunnock.quantization.ends import END_TYPES, float_ends, widen_to_pictures, with_stored_ends
from dunnock.quantization.layers import Layer, find_layers, why_unsuitable
from dunnock.quantization.measuring import best_seconds, stored_bytes, with_data_sizes
from dunnock.quantization.preparing import prepared, quantized_part
from dunnock.quantization.regions import Reach, plan_regions
from dunnock.quantization.report import LayerReport, QuantizationReport
from dunnock.quantization.rewriting import GraphQuantizer
from dunnock.quantization.selections import after_selections
from dunnock.runtime.module_inputs import sizes_from_shapes

DEFAULT_MAX_ERROR = 0.1
_SECONDS_FOR_THE_MODEL = 0.2
_MOST_NAMED = 3


def quantize(
    model: Model,
    batches: Iterable[Batch],
    *,
    ends: str | None = None,
    max_error: float = DEFAULT_MAX_ERROR,
    measure_speed: bool = True,
    report: Callable[[QuantizationReport], object] | None = None,
    progress: bool | None = None,
) -> Model:
    """A model whose convolutions and matrix products work in 8 bits.

    `batches` are input dicts like those that the model will meet, and are read once. A layer stays in float if it
    would be more than `max_error` off, if it is a main cause of the model's outputs being so, or if it would be
    slower on this CPU. Without `measure_speed`, the result does not depend on timing. `report` is called with a
    `QuantizationReport`: pass `print` to see it. Without it, that report's warnings are issued as Python warnings.

    `ends` is "int8" or "uint8" for a full-integer model, whose inputs and outputs have that type too. Speed then keeps
    no layer in float. `progress` shows a bar, by default where standard error is a terminal.
    """
    _check_arguments(model, ends, max_error, report)
    module = module_of(model, "quantising")
    graph = prepared(module, is_full=ends is not None)
    layers = _float_layers(graph)
    suitable = _suitable(layers, graph, may_be_none=ends is not None)
    stored_ends = float_ends(graph, module) if ends else []
    reach = Reach.FULL if ends else Reach.FUSED
    with ProgressBar(progress) as bar:
        reaches = (each for each in Reach if each.value <= reach.value)
        watched = [x for each in reaches for x in plan_regions(graph, suitable, {}, each, stored_ends).groups]
        calibration = calibrate(replace(module, graph=graph), list(dict.fromkeys(watched)), batches, bar)
        if ends:
            widen_to_pictures(module, calibration.histograms)
        sample = calibration.kept[0]
        given = sizes_from_shapes(module, {name: sample[name].shape for name in module.inputs})
        sizes = with_data_sizes(given, graph, calibration.kept)
        quantizer = GraphQuantizer(graph, calibration.histograms, reach, stored_ends)
        measures_speed = measure_speed and ends is None
        choice = choose_layers(quantizer, suitable, calibration, max_error, sizes, bar, measures_speed=measures_speed)

        result, seconds = module, None
        if choice.layers or ends:
            quantized = spell_out_idioms(quantizer.whole(choice.layers))
            quantized, weights = name_constants(quantized, module.graph, spared=quantized_part(graph))
            if measure_speed:
                bar.start("Timing the model", None, 0)
                seconds = best_seconds((module.graph, sample), (quantized, sample), _SECONDS_FOR_THE_MODEL)
            if ends:
                quantized = with_stored_ends(quantized, module, END_TYPES[ends])
            result = replace(module, graph=quantized, weights=weights)

    floats = _float_work(quantizer, choice) if ends else []
    before, after = stored_bytes(module.graph.nodes), stored_bytes(result.graph.nodes)
    outcome = QuantizationReport(
        layers=tuple(_describe(layer, choice) for layer in layers),
        batches=calibration.count,
        other_bytes=_bytes_outside(layers, graph),
        float_bytes=before,
        quantized_bytes=after,
        float_ms=seconds[0] * 1e3 if seconds else None,
        quantized_ms=seconds[1] * 1e3 if seconds else None,
        error=choice.error,
        warnings=tuple(_warnings(choice, seconds, after / before, max_error, floats, is_changed=result is not module)),
    )
    if report is not None:
        report(outcome)
    else:
        for warning in outcome.warnings:
            warnings.warn(f"{warning}. Pass report=print for the figures of each layer.", stacklevel=2)
    return Model(result)


def check_quantizable(model: Model, *, is_full: bool = False) -> None:
    """Raises what `quantize` would refuse this model for, before it reads a batch."""
    graph = prepared(module_of(model, "quantising"), is_full=False)
    _suitable(_float_layers(graph), graph, may_be_none=is_full)


def _check_arguments(model: object, ends: object, max_error: object, report: object) -> None:
    if not isinstance(model, Model):
        raise error(f"quantize takes a Model, but got a {type(model).__name__}", "open the file with dunnock.load")
    if ends is not None and not (isinstance(ends, str) and ends in END_TYPES):
        raise error(f"the ends cannot be {ends!r}", f"choose one of {quoted(END_TYPES)}, or leave it out for floats")
    if isinstance(max_error, bool) or not isinstance(max_error, numbers.Real) or not float(max_error) > 0:
        raise error(f"the largest error must be a number above 0, but is {max_error!r}", "give one such as 0.1 for 10%")
    if report is not None and not callable(report):
        raise error(f"report must be a function to call with the report, but is {report!r}", "pass report=print")


def _float_layers(graph: Graph) -> list[Layer]:
    done = quantized_part(graph)
    return [layer for layer in find_layers(graph) if layer.product not in done]


def _suitable(layers: list[Layer], graph: Graph, *, may_be_none: bool) -> list[Layer]:
    """With `may_be_none`, a model that is quantised already is taken for the sake of its ends."""
    suitable = [layer for layer in layers if why_unsuitable(layer) is None]
    if suitable or (may_be_none and quantized_part(graph)):
        return suitable
    if quantized_part(graph):
        raise error("the model is already quantised", "run it as it is, or start from its float original")
    example = f" (as for {layers[0].origin}, {why_unsuitable(layers[0])})" if layers else ""
    raise error(
        f"the model has nothing to quantise: no convolution or matrix product has constant float32 weights{example}",
        "run it as it is",
    )


def _float_work(quantizer: GraphQuantizer, choice: Choice) -> list[Origin]:
    """The nodes that still compute in float, before any selection."""
    graph, regions = quantizer.graph, quantizer.regions(choice.layers)
    integers = set(ancestry(regions.results, stop=regions.groups.keys() - regions.results))
    varying = set(graph.inputs.values())
    varying.update(node for node in graph.nodes if not varying.isdisjoint(node.inputs))
    left = varying - integers - quantized_part(graph) - after_selections(graph)
    nodes = (
        node for node in graph.nodes if node in left and node.dtype.kind == "f" and not isinstance(node.op, Movement)
    )
    return list(dict.fromkeys(node.origin for node in nodes if node.origin))


def _describe(layer: Layer, choice: Choice) -> LayerReport:
    seconds = choice.seconds.get(layer)
    operands = layer.product.inputs if layer.bias is None else (*layer.product.inputs, layer.bias)
    return LayerReport(
        node=layer.origin.name,
        operator=layer.origin.operator,
        float_bytes=stored_bytes(operands),
        quantized_bytes=choice.sizes.get(layer),
        float_ms=seconds[0] * 1e3 if seconds else None,
        quantized_ms=seconds[1] * 1e3 if seconds else None,
        error=choice.errors.get(layer),
        reason=choice.reasons.get(layer) or why_unsuitable(layer),
    )


def _bytes_outside(layers: list[Layer], graph: Graph) -> int:
    inside = {operand for layer in layers for operand in (*layer.product.inputs, layer.bias)}
    return stored_bytes(node for node in graph.nodes if node not in inside)


def _warnings(
    choice: Choice,
    seconds: tuple[float, float] | None,
    size_ratio: float,
    max_error: float,
    floats: list[Origin],
    *,
    is_changed: bool,
) -> Iterator[str]:
    if not is_changed:
        yield "Every layer stays in float, so the model is unchanged"
    if floats:
        named = ", ".join(map(str, floats[:_MOST_NAMED])) + (
            f" and {len(floats) - _MOST_NAMED} more" * (len(floats) > _MOST_NAMED)
        )
        yield f"The model is not full-integer: {named} stay in float"
    if seconds is not None and seconds[1] > seconds[0]:
        yield f"The quantised model is slower on this CPU: it takes {seconds[1] / seconds[0]:.2f} times as long"
    if size_ratio > 1:
        yield f"The quantised model is larger: it takes {size_ratio:.2f} times the bytes"
    if choice.error > max_error:
        yield f"The outputs are {choice.error:.1%} off, above the limit of {max_error:.1%}, with no one layer to blame"
