"""Decides which layers stay in float."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from dunnock.ir.dims import Sizes
from dunnock.quantization.calibration import Calibration
from dunnock.quantization.layers import Layer
from dunnock.quantization.measuring import OutputError, is_clearly_slower
from dunnock.quantization.rewriting import GraphQuantizer
from dunnock.quantization.selections import before_selections
from dunnock.quantization.trials import layer_bytes, layer_errors, layer_seconds

# Below this share of the limit a layer is one of many, and keeping it in float would cost more than it mends.
_CULPRIT_SHARE = 0.25
# Likewise where keeping it in float would leave more than this share of the error.
_RELIEVED_SHARE = 0.75

_ErrorOf = Callable[[Sequence[Layer]], float]
"""The error of the outputs with those layers in 8 bits."""


@dataclass
class Choice:
    """The layers to quantise, the output error that they give, why each other one is left, and what was measured."""

    layers: list[Layer]
    error: float = 0.0
    reasons: dict[Layer, str] = field(default_factory=dict)
    sizes: dict[Layer, int] = field(default_factory=dict)
    errors: dict[Layer, float] = field(default_factory=dict)
    seconds: dict[Layer, tuple[float, float]] = field(default_factory=dict)

    def leave(self, layer: Layer, reason: str) -> None:
        self.layers = [other for other in self.layers if other is not layer]
        self.reasons[layer] = reason


def choose_layers(
    quantizer: GraphQuantizer, layers: list[Layer], calibration: Calibration, max_error: float, timed_at: Sizes | None
) -> Choice:
    """Leave layers in float until the model's output is within `max_error`.

    The cheap tests come first: each layer by itself. Only then is the whole model run, without the layers that
    spoil its output alone, and last without those whose absence helps most.
    """
    choice = Choice(layers)
    regions = quantizer.regions(layers)
    choice.errors = layer_errors(quantizer, regions, calibration.kept)
    for layer in layers:
        choice.sizes[layer] = layer_bytes(quantizer, regions, layer)
        if timed_at is not None:
            choice.seconds[layer] = layer_seconds(quantizer, regions, layer, timed_at)
        seen = calibration.histograms[layer.source]
        if seen.low == seen.high:
            choice.leave(layer, "its input is zero on every sample, so its range is unknown")
        elif choice.errors[layer] > max_error:
            choice.leave(layer, f"its result would be {choice.errors[layer]:.1%} off")
        elif timed_at is not None and is_clearly_slower(*choice.seconds[layer]):
            before, after = choice.seconds[layer]
            choice.leave(layer, f"it would be slower, taking {after / before:.1f} times as long")

    judged = before_selections(quantizer.graph, layers, calibration.carried)
    compare = OutputError(judged, calibration.kept, calibration.carried)

    def output_error(chosen: Sequence[Layer]) -> float:
        return compare(quantizer.whole(chosen, judged))

    choice.error = output_error(choice.layers)
    if choice.error > max_error:
        for layer, effect in _culprits(choice.layers, output_error, _CULPRIT_SHARE * max_error):
            choice.leave(layer, f"by itself it would put the model's output {effect:.1%} off")
            choice.error = output_error(choice.layers)
            if choice.error <= max_error:
                break
    while choice.error > max_error and (relief := _best_relief(quantizer, choice, output_error)) is not None:
        layer, remaining = relief
        choice.leave(layer, f"with its result in 8 bits, the model's output would be {choice.error:.1%} off")
        choice.error = remaining
    return choice


def _best_relief(quantizer: GraphQuantizer, choice: Choice, output_error: _ErrorOf) -> tuple[Layer, float] | None:
    """The layer whose rounded result does most of the harm, and the error without it.

    A result is rounded only if a later layer is in 8 bits too, so trying each layer alone misses this.
    """
    regions = quantizer.regions(choice.layers)
    errors = {
        layer: output_error([other for other in choice.layers if other is not layer])
        for layer in choice.layers
        if layer.result in regions.results
    }
    best = min(errors, key=errors.__getitem__, default=None)
    return (best, errors[best]) if best is not None and errors[best] < _RELIEVED_SHARE * choice.error else None


def _culprits(layers: Sequence[Layer], output_error: _ErrorOf, least: float) -> Iterator[tuple[Layer, float]]:
    """The layers whose small errors the rest of the model magnifies, worst first."""
    effects = {layer: output_error([layer]) for layer in layers}
    return ((layer, effect) for layer, effect in sorted(effects.items(), key=lambda item: -item[1]) if effect > least)
