"""Decides which layers stay in float."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from dunnock.api.progress import ProgressBar
from dunnock.ir.dims import Sizes
from dunnock.passes.idioms import spell_out_idioms
from dunnock.quantization.calibration import Calibration
from dunnock.quantization.layers import Layer
from dunnock.quantization.measuring import OutputError, is_clearly_slower
from dunnock.quantization.regions import Reach
from dunnock.quantization.rewriting import GraphQuantizer
from dunnock.quantization.selections import before_selections
from dunnock.quantization.trials import LayerNoise, layer_bytes, layer_seconds, work_of

# Below this share of the limit a layer is one of many, and keeping it in float would cost more than it mends.
_CULPRIT_SHARE = 0.25
# Rounding fewer tensors costs other runtimes their integer kernels, so it must leave less than this share of the error.
_RELIEVED_SHARE = 0.75
_EXPLAINED_SHARE = 0.5
_SCREENING_FLOPS = 1e12
"""Layers are tried in the whole model on as many batches as this allows."""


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
    quantizer: GraphQuantizer,
    layers: list[Layer],
    calibration: Calibration,
    max_error: float,
    sizes: Sizes,
    bar: ProgressBar,
    *,
    measures_speed: bool,
) -> Choice:
    """Leave layers in float, and lower the reach of `quantizer`, until the model's output is within `max_error`.

    The cheap tests come first: each layer by itself. Only then is the whole model run, with fewer tensors rounded, and
    last without the layers that spoil its output most.
    """
    choice = Choice(layers)
    regions = quantizer.regions(layers)
    noise = LayerNoise(quantizer, regions)
    choice.errors = noise.errors(bar.counting("Trying each layer", calibration.kept))
    timed: dict[Hashable, tuple[float, float]] = {}
    for layer in bar.counting("Timing each layer", layers) if measures_speed else ():
        if (work := work_of(layer, regions, sizes)) not in timed:
            timed[work] = layer_seconds(quantizer, regions, layer, sizes)
        choice.seconds[layer] = timed[work]
    for layer in layers:
        choice.sizes[layer] = layer_bytes(quantizer, regions, layer)
        seen = calibration.histograms[layer.source]
        if seen.low == seen.high:
            choice.leave(layer, "its input is zero on every sample, so its range is unknown")
        elif choice.errors[layer] > max_error:
            choice.leave(layer, f"its result would be {choice.errors[layer]:.1%} off")
        elif measures_speed and is_clearly_slower(*choice.seconds[layer]):
            before, after = choice.seconds[layer]
            choice.leave(layer, f"it would be slower, taking {after / before:.1f} times as long")

    judged = before_selections(quantizer.graph, layers, calibration.carried)
    judge = OutputError(judged, calibration.kept, calibration.carried)

    def error_with(chosen: Sequence[Layer]) -> float:
        return judge(spell_out_idioms(quantizer.whole(chosen, judged)))

    def output_error() -> float:
        bar.start("Trying the whole model", None, 0)
        return error_with(choice.layers)

    choice.error = output_error()
    for reach in (Reach.FUSED, Reach.LEAN):
        if choice.error > max_error and quantizer.reach.value > reach.value:
            wider, stored = quantizer.reach, quantizer.regions(choice.layers).results
            quantizer.reach = reach
            is_other = quantizer.regions(choice.layers).results != stored
            if is_other and (lower := output_error()) < max(_RELIEVED_SHARE * choice.error, max_error):
                choice.error = lower
            else:
                quantizer.reach = wider
    if choice.error > max_error and choice.layers:
        flops = sum(sizes(x.op.flops(x.type, *(y.type for y in x.inputs))) for x in (each.product for each in layers))
        batches = min(max(int(_SCREENING_FLOPS / (flops * len(layers) + 1)), 1), len(calibration.kept))
        effects = noise.effects(judged, choice.layers, judge, batches, bar)
        if calibration.carried or math.hypot(*effects.values()) < _EXPLAINED_SHARE * choice.error:
            # Noise that feeds back, or that only other samples bring out, shows only in the quantised model itself.
            for layer in bar.counting("Trying layers again", choice.layers):
                effects[layer] = max(effects.get(layer, 0), error_with([layer]))
        _leave_culprits(choice, effects, max_error, output_error)
    return choice


def _leave_culprits(
    choice: Choice, effects: Mapping[Layer, float], max_error: float, output_error: Callable[[], float]
) -> None:
    """The worst first. Errors add about as their squares, so the model is run only when that promises enough."""
    culprits = sorted(
        (layer for layer in effects if effects[layer] > _CULPRIT_SHARE * max_error), key=effects.__getitem__
    )
    while culprits and choice.error > max_error:
        excess = choice.error**2 - max_error**2
        while culprits and excess > 0:
            layer = culprits.pop()
            choice.leave(layer, f"by itself it would put the model's output {effects[layer]:.1%} off")
            excess -= effects[layer] ** 2
        choice.error = output_error()
