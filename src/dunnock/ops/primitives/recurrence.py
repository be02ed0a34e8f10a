"""A recurrent layer over a sequence of any length, with its cell given as formulas."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.rules import Checker, check_kind, check_same_dtype, mismatch
from dunnock.ir.types import Array, TensorType
from dunnock.ir.values import Primitive
from dunnock.ops.composites.fused import Formula, evaluate_formula


@dataclass(frozen=True)
class Update:
    """Gives `state` a new value. The formula reads the gates, the phase's products, the states and parameters."""

    state: int
    formula: Formula
    epsilon: float | None = None
    """With one, the formula's results are standardised across the units, as layer norm does."""


@dataclass(frozen=True)
class Phase:
    """Multiplies the state `source` by the next `gates` blocks of the weights' columns, then makes its updates."""

    source: int
    gates: int
    updates: tuple[Update, ...]
    depth: int | None = None
    """How many of the source's units are multiplied, if not all. A projection makes states of two sizes."""
    width: int | None = None
    """How many units the updates compute, if not all. The rest become 0."""


@dataclass(frozen=True)
class Form:
    """Says that the phases are those of a textbook cell, which a file format may have a name for.

    State 0 is the output, and state 1 an LSTM's cell. The parameters are an LSTM's peepholes, in the order of their
    gates, or the recurrent biases of a GRU that resets after its product.
    """

    kind: Literal["RNN", "GRU", "LSTM"]
    gates: str
    """A letter for each, in order. An LSTM has i, f, c and o, or if it is coupled, no i."""
    activations: tuple[tuple[str, float | None, float | None], ...]
    """Each a name, an alpha and a beta."""
    clip: float | None = None
    """Of the gates, before their activations."""
    resets_after: bool = False
    forgets_input: bool = False
    is_masked: bool = False
    """Whether a last gate is 1 within each sample's own length, and 0 beyond it."""

    @property
    def states(self) -> int:
        return 2 if self.kind == "LSTM" else 1


@dataclass(frozen=True)
class Recurrence(Primitive):
    """Gives every state after every step: [step, sample, state, unit]. A step updates each state once.

    The inputs are `gates` [step, sample, gate, unit], which hold all that needs no state; `weights` [unit, product *
    unit]; the `initial` states [sample, state, unit]; and `parameters` [parameter, unit].
    """

    phases: tuple[Phase, ...]
    form: Form | None = None
    dropout: tuple[float, str] | None = None
    """In training only, the rate at which state 0 is dropped after each step, and the name of its masks."""

    def infer(
        self, check: Checker, gates: TensorType, weights: TensorType, initial: TensorType, parameters: TensorType
    ) -> TensorType:
        check_same_dtype(gates, weights, initial, parameters)
        check_kind("f", input=gates)
        steps, samples, _, units = gates.shape
        states = sum(len(phase.updates) for phase in self.phases)
        for role, given, expected in (
            ("recurrent weights", weights, (units, sum(phase.gates for phase in self.phases) * units)),
            ("initial states", initial, (samples, states, units)),
        ):
            if given.rank != len(expected) or any(check.fails(dims.equal(a, b)) for a, b in zip(given.shape, expected)):
                raise mismatch(
                    f"its {role} make {given}, where {samples} samples of {units} units need {list(expected)}"
                )
        return gates.with_shape((steps, samples, states, units))

    def flops(self, result: TensorType, gates: TensorType, weights: TensorType, *others: TensorType) -> Dim:
        return 2 * gates.shape[0] * gates.shape[1] * weights.size

    def evaluate(self, gates: Array, weights: Array, initial: Array, parameters: Array) -> Array:
        history = np.zeros((len(gates), *initial.shape), gates.dtype)
        states = list(initial.swapaxes(0, 1))
        blocks = np.split(weights, np.cumsum([phase.gates * len(weights) for phase in self.phases]), axis=1)
        for step, inputs in enumerate(gates.swapaxes(1, 2)):
            for phase, block in zip(self.phases, blocks):
                with np.errstate(all="ignore"):
                    product = states[phase.source][:, : phase.depth] @ block[: phase.depth]
                products = np.split(product, phase.gates, axis=1)
                for update in phase.updates:
                    operands = [each[..., : phase.width] for each in (*inputs, *products, *states, *parameters)]
                    new = evaluate_formula(update.formula, operands)
                    if update.epsilon is not None:
                        new = _standardized(new, update.epsilon)
                    history[step, :, update.state, : phase.width] = new
                    states[update.state] = history[step, :, update.state]
        return history


def _standardized(x: Array, epsilon: float) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray((x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon))
