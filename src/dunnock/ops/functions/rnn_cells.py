"""The recurrent cells of every format, and running one over a sequence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from dunnock.ir.dims import Dim
from dunnock.ir.lazy import cached_property
from dunnock.ir.types import FLOAT32, TensorType
from dunnock.ir.values import Value, apply, cast, clip, constant, is_call, scalar_of, where
from dunnock.ops.composites.normalization import Standardize
from dunnock.ops.composites.quantization import rounded_to
from dunnock.ops.functions.rearranging import pick, split
from dunnock.ops.functions.rnn_steps import unroll
from dunnock.ops.functions.rnn_tracing import traced
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Concat, broadcast_to, flip, narrow, reshape
from dunnock.ops.primitives.recurrence import Form, Recurrence
from dunnock.ops.primitives.sources import Input, Iota

_NORM_EPSILON = 1e-8
_Keep: TypeAlias = Callable[[int, Value], Value]
"""What becomes of the new value of the state with that number."""


@dataclass(frozen=True)
class Activation:
    """`name` is ONNX's for the function, if it has one."""

    function: Callable[[Value], Value]
    name: str | None = None
    alpha: float | None = None
    beta: float | None = None

    @staticmethod
    def of(function: Callable[[Value], Value]) -> Activation:
        """Named, if it is one of the three usual ones."""
        x = Input("x", TensorType(FLOAT32, (1, 2)))()
        y = function(x)
        if y.inputs[:1] != (x,):
            return Activation(function)
        if is_call(y, "maximum") and scalar_of(y.inputs[1]) == 0:
            return Activation(function, "Relu")
        return Activation(function, next((name for name in ("Tanh", "Sigmoid") if is_call(y, name.lower())), None))


SIGMOID = Activation.of(lambda x: apply("sigmoid", x))


@dataclass(frozen=True)
class Storage:
    """How a state is held between steps: clipped to `limit` unless that is 0, and rounded if `type` is quantised."""

    limit: float = 0
    type: TensorType | None = None

    def __call__(self, x: Value) -> Value:
        x = clip(x, -self.limit, self.limit) if self.limit > 0 else x
        return x if self.type is None else rounded_to(x, self.type.dtype, self.type.quantization)


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One step. It is given what the inputs and the biases add to its gates, which lie side by side."""

    recurrent: Value
    """[outputs, gates * units]"""
    activations: Sequence[Activation]
    gates: str
    """A letter for each, in order."""
    clip: float | None = None
    """Of the gates, before their activations."""
    storage: Mapping[int, Storage] = field(default_factory=dict)
    """By the number of the state."""

    @property
    def units(self) -> Dim:
        return self.recurrent.shape[1] // len(self.gates)

    @cached_property
    def parameters(self) -> list[Value]:
        """As `Form` orders them."""
        return []

    def form(self) -> Form | None:
        raise NotImplementedError

    def _advance(self, driven: dict[str, Value], states: list[Value], keep: _Keep) -> list[Value]:
        raise NotImplementedError

    def step(self, driven: Value, states: list[Value]) -> list[Value]:
        """The new states, of which the first is the output. If a further gate is 0 for a sample, its states stay."""
        count = len(self.gates)
        is_masked = driven.shape[1] != self.recurrent.shape[1]
        parts = split(driven, 1, [self.units] * (count + 1 if is_masked else count))

        def keep(state: int, new: Value) -> Value:
            new = self.storage.get(state, Storage())(new)
            return where(parts[-1] > 0, new, states[state]) if is_masked else new

        return self._advance(dict(zip(self.gates, parts)), states, keep)

    def _recalled(self, state: Value, gates: str) -> dict[str, Value]:
        """What `state` adds to some neighbouring gates."""
        weights = narrow(self.recurrent, 1, self.gates.index(gates) * self.units, len(gates) * self.units)
        return dict(zip(gates, split(MatMul()(state, weights), 1, [self.units] * len(gates))))

    def _activate(self, number: int, x: Value) -> Value:
        return self.activations[number].function(x if self.clip is None else clip(x, -self.clip, self.clip))

    def _plain_form(self, form: Form) -> Form | None:
        """With the activations and the clip, unless it has something that a textbook cell lacks."""
        named = tuple((each.name, each.alpha, each.beta) for each in self.activations if each.name)
        probe = Input("x", TensorType(FLOAT32, ()))()
        if len(named) < len(self.activations) or any(held(probe) is not probe for held in self.storage.values()):
            return None
        return replace(form, activations=named, clip=self.clip)


@dataclass(frozen=True, kw_only=True)
class RnnCell(Cell):
    gates: str = "h"

    def form(self) -> Form | None:
        return self._plain_form(Form("RNN", self.gates, ()))

    def _advance(self, driven: dict[str, Value], states: list[Value], keep: _Keep) -> list[Value]:
        return [keep(0, self._activate(0, driven["h"] + self._recalled(states[0], "h")["h"]))]


@dataclass(frozen=True, kw_only=True)
class GruCell(Cell):
    """The gates are update, reset and proposal. The activations are those of the first two, and of the last."""

    gates: str = "zrh"
    resets_after: bool
    """Whether the reset gate scales the state's product, and not the state."""
    recurrent_bias: Value | None = None
    """Added to that product. Any other cell's joins the input's bias."""

    @cached_property
    def parameters(self) -> list[Value]:
        return [] if self.recurrent_bias is None else split(self.recurrent_bias, 0, [self.units] * 3)

    def form(self) -> Form | None:
        return self._plain_form(Form("GRU", self.gates, (), resets_after=self.resets_after))

    def _advance(self, driven: dict[str, Value], states: list[Value], keep: _Keep) -> list[Value]:
        (state,) = states
        recalled = self._recalled(state, "zrh" if self.resets_after else "zr")
        for gate, bias in zip(self.gates, self.parameters):
            recalled[gate] = recalled[gate] + bias
        update, reset = (self._activate(0, driven[gate] + recalled[gate]) for gate in "zr")
        memory = reset * recalled["h"] if self.resets_after else self._recalled(reset * state, "h")["h"]
        return [keep(0, (1 - update) * self._activate(1, driven["h"] + memory) + update * state)]


@dataclass(frozen=True, kw_only=True)
class LstmCell(Cell):
    """The states are the output and the cell. The activations are those of the gates, the proposal and the cell.

    The gates are input, forget, cell and output, in any order. Where there is no input gate, it is one less the
    forget gate.
    """

    forgets_input: bool = False
    """Whether the forget gate is ignored, and one less the input gate."""
    peepholes: Mapping[str, Value] = field(default_factory=dict)
    norms: Mapping[str, tuple[Value, Value]] = field(default_factory=dict)
    """The gain and the bias of each gate that is layer-normalised."""
    projection: Value | None = None
    projection_bias: Value | None = None

    @cached_property
    def parameters(self) -> list[Value]:
        return [self.peepholes[gate] for gate in self.gates if gate in self.peepholes]

    def form(self) -> Form | None:
        has_some_peepholes = len(self.peepholes) not in (0, len(self.gates) - 1)
        if self.norms or self.projection or self.projection_bias or has_some_peepholes:
            return None
        return self._plain_form(Form("LSTM", self.gates, (), forgets_input=self.forgets_input))

    def _advance(self, driven: dict[str, Value], states: list[Value], keep: _Keep) -> list[Value]:
        """One step. With coupled gates, either of the input and the forget gate is 1 less the other."""
        output, cell = states
        recalled = self._recalled(output, self.gates)

        def opened(gate: str, cell: Value) -> Value:
            total = driven[gate] + recalled[gate]
            if gate in self.peepholes:
                total = total + cell * self.peepholes[gate]
            if gate in self.norms:
                gain, bias = self.norms[gate]
                total = Standardize((1,), _NORM_EPSILON)(total) * gain + bias
            return self._activate(1 if gate == "c" else 0, total)

        if self.forgets_input:
            admitted = opened("i", cell)
            kept = 1 - admitted
        else:
            kept = opened("f", cell)
            admitted = opened("i", cell) if "i" in self.gates else 1 - kept
        cell = keep(1, cell * kept + opened("c", cell) * admitted)
        output = opened("o", cell) * self.activations[2].function(cell)
        if self.projection is not None:
            output = MatMul()(output, self.projection)
        if self.projection_bias is not None:
            output = output + self.projection_bias
        return [keep(0, output), cell]


def zero_state(driven: Value, units: Dim) -> Value:
    return broadcast_to(constant(0, driven.dtype), (driven.shape[1], units))


def _histories(cell: Cell, rows: Value, firsts: list[Value], dropout: tuple[float, str] | None) -> list[Value]:
    """Each state after every step, as [step, sample, 1, unit]."""
    row = Input("row", rows.type.with_shape(rows.shape[1:]))()
    states = [Input(f"state {n}", row.type.with_shape((row.shape[0], x.shape[1])))() for n, x in enumerate(firsts)]
    history = traced(row, states, cell.step(row, states), rows, firsts, cell.parameters)
    if history is None:
        return [reshape(x, (*x.shape[:2], 1, x.shape[2])) for x in unroll(cell.step, rows, firsts, dropout)]
    assert isinstance(history.op, Recurrence)
    form = cell.form()
    if form is not None:
        form = replace(form, is_masked=rows.shape[2] != cell.recurrent.shape[1])
    history = replace(history.op, form=form, dropout=dropout)(*history.inputs)
    return [narrow(narrow(history, 2, n, 1), 3, 0, first.shape[1]) for n, first in enumerate(firsts)]


def recur(
    cell: Cell,
    driven: Value,
    firsts: list[Value],
    *,
    backward: bool = False,
    lengths: Value | None = None,
    dropout: tuple[float, str] | None = None,
) -> tuple[Value, list[Value]]:
    """The output at every step, and the last states. It is one `Recurrence`, or if the cell cannot be, unrolled.

    `driven` is [step, sample, gates * units], computed for the whole sequence at once. Beyond a sample's own length in
    `lengths` [sample, 1], its outputs are 0; and if that length is 0, so are its last states.
    """
    (steps, samples, _), is_running = driven.shape, None
    if lengths is not None:
        is_running = reshape(Iota(steps)(), (steps, 1, 1)) < lengths
        driven = Concat(2)(driven, broadcast_to(cast(is_running, driven.dtype), (steps, samples, cell.units)))
    histories = _histories(cell, flip(driven, 0) if backward else driven, firsts, dropout)
    outputs = pick(flip(histories[0], 0) if backward else histories[0], 2, 0)
    lasts = [reshape(narrow(x, 0, steps - 1, 1), (samples, x.shape[3])) for x in histories]
    if is_running is None:
        return outputs, lasts
    return where(is_running, outputs, 0), [where(pick(is_running, 0, 0), last, 0) for last in lasts]
