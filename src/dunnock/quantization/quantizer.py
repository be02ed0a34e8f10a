"""`dunnock.quantize`."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from dunnock.api.model import Model, module_of
from dunnock.ir.errors import error
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ops.composites.attention import Attention
from dunnock.ops.composites.dropout import Dropout
from dunnock.ops.composites.integer_gemm import IntegerGemm
from dunnock.ops.composites.normalization import BatchNorm
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.passes.naming import name_constants
from dunnock.passes.pipeline import optimize
from dunnock.quantization.calibration import Batch, calibrate
from dunnock.quantization.choosing import Choice, choose_layers
from dunnock.quantization.layers import Layer, find_layers, why_unsuitable
from dunnock.quantization.measuring import best_seconds, stored_bytes, with_data_sizes
from dunnock.quantization.regions import plan_regions
from dunnock.quantization.report import LayerReport, QuantizationReport
from dunnock.quantization.rewriting import GraphQuantizer
from dunnock.runtime.module_inputs import sizes_from_shapes

DEFAULT_MAX_ERROR = 0.1
_SECONDS_FOR_THE_MODEL = 0.2


def quantize(
    model: Model,
    batches: Iterable[Batch],
    *,
    max_error: float = DEFAULT_MAX_ERROR,
    measure_speed: bool = True,
    report: Callable[[QuantizationReport], object] | None = None,
) -> Model:
    """A model with the same inputs and outputs whose convolutions and matrix products work in 8 bits.

    `batches` are input dicts like those that the model will meet, and are read once. A layer stays in float if it
    would be more than `max_error` off, if it is a main cause of the model's outputs being so, or if it would be
    slower on this CPU. Without `measure_speed`, the result does not depend on timing. `report` is called with a
    `QuantizationReport`: pass `print` to see it. Without it, that report's warnings are issued as Python warnings.
    """
    _check_arguments(model, max_error, report)
    module = module_of(model, "quantising")
    graph = _prepared(module)
    layers = find_layers(graph)
    suitable = _suitable(layers)
    stored = list(plan_regions(graph, suitable, reaches={}).groups)
    calibration = calibrate(replace(module, graph=graph), stored, batches)
    sample = calibration.kept[0]
    given = sizes_from_shapes(module, {name: sample[name].shape for name in module.inputs})
    sizes = with_data_sizes(given, graph, calibration.kept) if measure_speed else None

    quantizer = GraphQuantizer(graph, calibration.histograms)
    choice = choose_layers(quantizer, suitable, calibration, max_error, sizes)
    result = module
    seconds = None
    if choice.layers:
        quantized, weights = name_constants(quantizer.whole(choice.layers), module.graph)
        result = replace(module, graph=quantized, weights=weights)
        if measure_speed:
            seconds = best_seconds((module.graph, sample), (quantized, sample), _SECONDS_FOR_THE_MODEL)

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
        warnings=tuple(_warnings(choice, seconds, after / before, max_error)),
    )
    if report is not None:
        report(outcome)
    else:
        for warning in outcome.warnings:
            warnings.warn(f"{warning}. Pass report=print for the figures of each layer.", stacklevel=2)
    return Model(result)


def check_quantizable(model: Model) -> None:
    """Raises what `quantize` would refuse this model for, before it reads a batch."""
    _suitable(find_layers(_prepared(module_of(model, "quantising"))))


def _check_arguments(model: object, max_error: object, report: object) -> None:
    if not isinstance(model, Model):
        raise error(f"quantize takes a Model, but got a {type(model).__name__}", "open the file with dunnock.load")
    if isinstance(max_error, bool) or not isinstance(max_error, numbers.Real) or not float(max_error) > 0:
        raise error(f"the largest error must be a number above 0, but is {max_error!r}", "give one such as 0.1 for 10%")
    if report is not None and not callable(report):
        raise error(f"report must be a function to call with the report, but is {report!r}", "pass report=print")


def _prepared(module: Module) -> Graph:
    """With batch norm folded into the weights, attention spelled out, and every other composite whole."""
    module.check_has_weights()
    for node in module.graph.nodes:
        if isinstance(node.op, Quantize | Dequantize | IntegerGemm):
            raise error("the model is already quantised", "run it as it is, or start from its float original")
    return optimize(module.graph, lambda node: not isinstance(node.op, Attention | BatchNorm | Dropout))


def _suitable(layers: list[Layer]) -> list[Layer]:
    if suitable := [layer for layer in layers if why_unsuitable(layer) is None]:
        return suitable
    example = f" (as for {layers[0].origin}, {why_unsuitable(layers[0])})" if layers else ""
    raise error(
        f"the model has nothing to quantise: no convolution or matrix product has constant float32 weights{example}",
        "run it as it is",
    )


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
    choice: Choice, seconds: tuple[float, float] | None, size_ratio: float, max_error: float
) -> Iterator[str]:
    if not choice.layers:
        yield "Every layer stays in float, so the model is unchanged"
    if seconds is not None and seconds[1] > seconds[0]:
        yield f"The quantised model is slower on this CPU: it takes {seconds[1] / seconds[0]:.2f} times as long"
    if size_ratio > 1:
        yield f"The quantised model is larger: it takes {size_ratio:.2f} times the bytes"
    if choice.error > max_error:
        yield f"The outputs are {choice.error:.1%} off, above the limit of {max_error:.1%}, with no one layer to blame"
