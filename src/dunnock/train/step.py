"""The graph of one whole step: forward, backward, and each weight's update in place."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dunnock.ir.dims import Sizes
from dunnock.ir.errors import Problem, raise_any
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.types import BOOL, FLOAT32, FLOAT64, INT64, Array, DType, TensorType
from dunnock.ir.values import Value, apply, cast, where
from dunnock.ops.composites.dropout import Dropout, UniformNoise
from dunnock.ops.composites.normalization import Softmax, Standardize
from dunnock.ops.primitives.reduction import reduce_all
from dunnock.ops.primitives.sources import Input
from dunnock.passes.float16_promotion import promote_float16
from dunnock.passes.ordering import with_updates
from dunnock.passes.pipeline import simplify
from dunnock.train.autodiff import CustomVjp, differentiate
from dunnock.train.modes import Draw, TrainingMode, enter_training, uses_batch_statistics
from dunnock.train.optimizers import Optimizer
from dunnock.train.recompute import Recomputer
from dunnock.train.straight_through import is_quantized, straight_through
from dunnock.train.unrolling import unroll_recurrences
from dunnock.train.variables import Variable

Gradients: TypeAlias = dict[Variable, Value]
Data: TypeAlias = Mapping[str, Array]

SETTINGS: dict[str, DType] = {
    "(rate)": FLOAT32,
    "(step)": FLOAT64,
    "(draw)": INT64,
    "(share)": FLOAT32,
    "(is first)": BOOL,
    "(is last)": BOOL,
}
"""The scalars that each run is given. The last three are for micro-batches."""


@dataclass(frozen=True)
class Objective:
    """`graph` takes the `data`, labels among them, and then the `variables`. `loss` is a scalar from its outputs."""

    graph: Graph
    data: tuple[str, ...]
    variables: tuple[Variable, ...]
    loss: Callable[[Mapping[str, Value]], tuple[Value, Mapping[Value, CustomVjp]]]
    adjust: Callable[[Gradients], Gradients] = lambda gradients: gradients
    """Applied to the gradients before the optimiser, as clipping is."""
    report: Callable[[Mapping[str, Value]], Mapping[str, Value]] = lambda outputs: outputs
    """What a prediction gives of the outputs."""
    count: Callable[[Data], int] = lambda data: len(next(iter(data.values())))
    """How many terms the loss is the mean of."""
    mixes_samples: bool = False
    """Whether the loss compares the samples of a batch."""
    variant: Callable[[Objective], Objective] | None = None
    """Makes the objective that takes labels in their other form."""


def clip_by_norm(gradients: Gradients, limit: float) -> Gradients:
    """Scale all together, so that their joint L2 norm is at most `limit`."""
    squares = [cast(reduce_all("add", g * g), FLOAT32) for g in gradients.values()]
    factor = apply("minimum", limit / (apply("sqrt", sum(squares[1:], squares[0])) + 1e-6), 1)
    return {variable: gradient * cast(factor, gradient.dtype) for variable, gradient in gradients.items()}


def slot_name(variable: Variable, slot: str) -> str:
    return f"{slot} {variable.name}"


def forward_in_training(graph: Graph, draw: Value) -> TrainingMode:
    """Quantised layers stay as they are written, and become integer arithmetic only with the whole step."""

    def stays_whole(node: Value) -> bool:
        is_random = isinstance(node.op, UniformNoise | Dropout | Draw)
        return (
            is_random or isinstance(node.op, Softmax | Standardize) or is_quantized(node) or uses_batch_statistics(node)
        )

    mode = enter_training(simplify(promote_float16(unroll_recurrences(graph), casts_round=False), stays_whole), draw)
    mode.custom_vjps |= straight_through(ancestry(mode.outputs.values()))
    return mode


def gradients_of(loss: Value, variables: Sequence[Variable], custom_vjps: Mapping[Value, CustomVjp]) -> Gradients:
    trained = [variable for variable in variables if not variable.is_statistic]
    found = differentiate(loss, {variable.input for variable in trained}, custom_vjps)
    remedy = "leave it out of trainable=, or train on an output that depends on it"
    raise_any(
        Problem(cause=f"no gradient reaches the weight {variable.name!r}", remedy=remedy)
        for variable in trained
        if variable.input not in found
    )
    return {variable: found[variable.input] for variable in trained}


class StepGraphs:
    """The graphs that can do a step, from the fastest to the smallest. Each gives the loss and updates its state."""

    def __init__(self, objective: Objective, optimizer: Optimizer, frozen: Collection[str]) -> None:
        """`frozen` names the inputs that are weights, but no variables."""
        self._objective, self._optimizer = objective, optimizer
        self.frozen = {name: objective.graph.inputs[name] for name in frozen}
        self._settings = {name: Input(name, TensorType(dtype, ()))() for name, dtype in SETTINGS.items()}
        mode = forward_in_training(objective.graph, self._settings["(draw)"])
        self._loss, custom_vjps = objective.loss(mode.outputs)
        self._statistics, self.mixes_samples = mode.statistics, mode.mixes_samples or objective.mixes_samples
        found = gradients_of(self._loss, objective.variables, {**mode.custom_vjps, **custom_vjps})
        trained = {variable.input: variable for variable in found}
        # From the last layer back, which is the order in which they are ready.
        used = dict.fromkeys(source for node in ancestry([self._loss]) for source in node.inputs if source in trained)
        self._trained = [trained[value] for value in reversed(used)]
        self._gradients = [found[each] for each in self._trained]

    def recomputer(self, sizes: Sizes) -> Recomputer:
        data = [self._objective.graph.inputs[name] for name in self._objective.data]
        return Recomputer([self._loss], self._gradients, data, self.frozen.values(), sizes)

    def graph(self, gradient_values: Sequence[Value], *, in_micro_batches: bool) -> Graph:
        """`gradient_values` are as a `recomputer` rewrote them."""
        inputs = {name: self._objective.graph.inputs[name] for name in self._objective.data}
        inputs |= self._settings | self.frozen
        outputs = {"(loss)": self._loss}
        # A step whose loss is not a number changes nothing.
        is_sound = apply("equal", self._loss - self._loss, 0)
        commits = apply("and", is_sound, self._settings["(is last)"]) if in_micro_batches else is_sound

        def state(name: str, like: Value) -> Value:
            return inputs.setdefault(name, Input(name, like.type)())

        for variable in self._objective.variables:
            inputs[name := slot_name(variable, "weight")] = variable.input
            if variable.input in self._statistics:
                outputs[name] = where(is_sound, self._statistics[variable.input], variable.input)
        gradients = dict(zip(self._trained, gradient_values))
        sums = {}
        for variable in self._trained if in_micro_batches else ():
            earlier = where(self._settings["(is first)"], 0, state(slot_name(variable, "sum"), variable.input))
            share = cast(self._settings["(share)"], earlier.dtype)
            sums[variable] = gradients[variable] = earlier + gradients[variable] * share
        for variable, gradient in self._objective.adjust(gradients).items():
            names = [slot_name(variable, slot) for slot in ("weight", *self._optimizer._slots)]
            weight, *slots = old = [state(name, variable.input) for name in names]
            rate = cast(self._settings["(rate)"], weight.dtype)
            new = self._optimizer._update(weight, gradient, slots, rate, self._settings["(step)"])
            outputs.update({slot_name(variable, "sum"): sums[variable]} if in_micro_batches else {})
            outputs.update((name, where(commits, after, before)) for name, after, before in zip(names, new, old))
        return with_updates(Graph(inputs, outputs), {name: name for name in outputs if name in inputs})
