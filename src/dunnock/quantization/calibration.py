"""Runs the float model over the user's samples, once, and records the values that its tensors take."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from dunnock.api.progress import ProgressBar
from dunnock.ir.errors import DunnockError, error, quoted
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.runs import RUN_NUMBER
from dunnock.ir.types import Array
from dunnock.ir.values import Value
from dunnock.quantization.measuring import compile_graph
from dunnock.quantization.ranges import Histogram
from dunnock.runtime.module_inputs import signature_of

Batch: TypeAlias = Mapping[str, Array]

_MOST_KEPT_BATCHES = 32
_MOST_KEPT_STEPS = 1024
_MOST_KEPT_BYTES = 32_000_000


@dataclass(frozen=True)
class Calibration:
    histograms: dict[Value, Histogram]
    kept: list[Batch]
    """A fair sample of the batches, each with the states that it met, on which to measure error and speed.

    For a model with state they are the first batches, in order, since its error can build up from one to the next.
    """
    carried: tuple[str, ...]
    """The names of the states, less the number of the run, which is the same in every form of the model."""
    count: int


def calibrate(module: Module, tensors: Sequence[Value], batches: Iterable[Batch], bar: ProgressBar) -> Calibration:
    """States carry over from one batch to the next, as in a session."""
    graph = module.graph
    states = module.states
    watched = list(dict.fromkeys([*tensors, *(graph.outputs[name] for name in states)]))
    session = compile_graph(Graph(graph.inputs, {str(index): value for index, value in enumerate(watched)}), None)
    histograms = {tensor: Histogram() for tensor in tensors}
    kept: list[Batch] = []
    carried = tuple(name for name in states if name != RUN_NUMBER)
    draws = random.Random(0)
    signature = signature_of(module)
    count = 0
    for count, batch in enumerate(bar.counting("Calibrating", _checked(batches, module)), start=1):
        try:
            inputs = dict(zip(module.inputs, signature.arrays(batch))) | states
            values = dict(zip(watched, session.run(inputs).values()))
            _check_finite(inputs, {tensor: values[tensor] for tensor in tensors})
        except DunnockError as failure:
            placed = (replace(problem, cause=f"in batch {count}, {problem.cause}") for problem in failure.problems)
            raise DunnockError(*placed) from None
        for tensor, histogram in histograms.items():
            histogram.add(values[tensor])
        if not carried:
            _keep_fairly(kept, inputs, count, draws)
        elif len(kept) == count - 1 and _has_room(kept, inputs, _MOST_KEPT_STEPS):
            kept.append(_copied(inputs))
        states = {name: values[graph.outputs[name]] for name in states}
    if not kept:
        raise error(
            "there are no samples to calibrate on", "give at least one batch with data; a generator can be read once"
        )
    return Calibration(histograms, kept, carried, count)


def _checked(batches: Iterable[Batch], module: Module) -> Iterable[Batch]:
    remedy = f"pass a list or a generator of dicts with the keys {quoted(module.inputs)}"
    if not isinstance(batches, Mapping | str | np.ndarray):
        try:
            return batches if isinstance(batches, list | tuple) else iter(batches)
        except TypeError:
            pass
    raise error(f"the batches must be an iterable of input dicts, but are a {type(batches).__name__}", remedy)


def _check_finite(inputs: Batch, values: Mapping[Value, Array]) -> None:
    spoiled = [tensor for tensor, array in values.items() if not np.isfinite(array).all()]
    for name, array in inputs.items():
        # An infinite input may be a mask, which is at fault only if it reaches a layer.
        if array.dtype.kind == "f" and (~np.isfinite(array) if spoiled else np.isnan(array)).any():
            raise error(f"input {name!r} holds NaN or infinity", "mend that sample, or leave it out")
    if spoiled:
        first = min(spoiled, key=lambda tensor: tensor.depth)
        raise error(
            "its result holds NaN or infinity, so it has no range",
            "scale the samples as the model expects, or leave that one out",
            first.origin,
        )


def _keep_fairly(kept: list[Batch], inputs: Batch, count: int, draws: random.Random) -> None:
    """Reservoir sampling, because samples often come sorted by class."""
    if not any(array.size for array in inputs.values()):
        return
    has_room = _has_room(kept, inputs, _MOST_KEPT_BATCHES)
    place = len(kept) if has_room else draws.randrange(count)
    if has_room or place < len(kept):
        kept[place : place + 1] = [_copied(inputs)]


def _has_room(kept: list[Batch], inputs: Batch, most: int) -> bool:
    size = sum(array.nbytes for array in inputs.values())
    return len(kept) < max(1, min(most, _MOST_KEPT_BYTES // max(size, 1)))


def _copied(inputs: Batch) -> Batch:
    """A generator may fill the same arrays again."""
    return {name: array.copy() for name, array in inputs.items()}
