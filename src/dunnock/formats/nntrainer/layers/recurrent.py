"""Recurrent layers, and their cells as layers of one step."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from dunnock.formats.nntrainer import properties as p
from dunnock.formats.nntrainer.layers.activations import ACTIVATIONS
from dunnock.formats.nntrainer.layers.registry import WEIGHTED, Layer, activation, builds
from dunnock.formats.nntrainer.properties import REQUIRED, Schema
from dunnock.ir.dims import Dim
from dunnock.ir.problems import unsupported
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Value, constant, where
from dunnock.ops.functions.rearranging import split
from dunnock.ops.functions.rnn_cells import unroll
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Concat, broadcast_to, move_axis, narrow, reshape


class _Cell:
    """Declares one direction's weights. A step takes what `driven` gave for it, and the states, each [batch, unit]."""

    def __init__(self, layer: Layer, gates: int, prefix: str = "") -> None:
        self._layer, self._units = layer, layer["unit"]
        width = gates * self._units
        self._input_weights = layer.weight(f"{prefix}weight_ih", (layer.x.shape[3], width))
        self._state_weights = layer.weight(f"{prefix}weight_hh", (self._units, width))
        names = [] if layer["disable_bias"] else ["bias_h"] if layer["integrate_bias"] else ["bias_ih", "bias_hh"]
        self._biases = [layer.bias(prefix + name, width) for name in names]
        self._activate = ACTIVATIONS[layer["hidden_state_activation"]]

    def driven(self, x: Value) -> Value:
        return sum(self._biases[:1], MatMul()(x, self._input_weights))

    def _recalled(self, state: Value, first: int, gates: int) -> Value:
        start, count = first * self._units, gates * self._units
        biases = (narrow(bias, 0, start, count) for bias in self._biases[1:])
        return sum(biases, MatMul()(state, narrow(self._state_weights, 1, start, count)))

    def _gates(self, x: Value, count: int) -> list[Value]:
        return split(x, 1, [self._units] * count)

    def rnn(self, driven: Value, states: list[Value]) -> list[Value]:
        return [self._activate(driven + self._recalled(states[0], 0, 1))]

    def lstm(self, driven: Value, states: list[Value]) -> list[Value]:
        gate = ACTIVATIONS[self._layer["recurrent_activation"]]
        admit, keep, proposal, show = self._gates(driven + self._recalled(states[0], 0, 4), 4)
        cell = gate(keep) * states[1] + gate(admit) * self._activate(proposal)
        return [gate(show) * self._activate(cell), cell]

    def gru(self, driven: Value, states: list[Value]) -> list[Value]:
        gate, (state,), inputs = ACTIVATIONS[self._layer["recurrent_activation"]], states, self._gates(driven, 3)
        early = 3 if self._layer["reset_after"] else 2
        recalled = self._gates(self._recalled(state, 0, early), early)
        keep, reset = gate(inputs[0] + recalled[0]), gate(inputs[1] + recalled[1])
        memory = reset * recalled[2] if early == 3 else self._recalled(reset * state, 2, 1)
        return [keep * state + (1 - keep) * self._activate(inputs[2] + memory)]


@dataclass(frozen=True)
class _Kind:
    step: Callable[[_Cell, Value, list[Value]], list[Value]]
    gates: int
    states: int
    keys: Schema


_KEYS: Schema = {
    **WEIGHTED,
    "unit": (p.count, REQUIRED),
    "hidden_state_activation": (activation, "tanh"),
    "integrate_bias": (p.flag, False),
    "dropout_rate": (p.fraction, 0.0),
}
_GATED: Schema = {**_KEYS, "recurrent_activation": (activation, "sigmoid")}
_KINDS = {
    "rnn": _Kind(_Cell.rnn, 1, 1, _KEYS),
    "lstm": _Kind(_Cell.lstm, 4, 2, _GATED),
    "gru": _Kind(_Cell.gru, 3, 1, {**_GATED, "reset_after": (p.flag, True)}),
}


def _direction(kind: _Kind, layer: Layer, prefix: str) -> Value:
    """[time, batch, unit]"""
    (batch, _, steps, width), cell, times = layer.x.shape, _Cell(layer, kind.gates, prefix), itertools.count()

    def step(driven: Value, states: list[Value]) -> list[Value]:
        output, *others = kind.step(cell, driven, states)
        return [layer.dropout(output, f"{prefix}{next(times)}"), *others]

    driven = move_axis(cell.driven(reshape(layer.x, (batch, steps, width))), 1, 0)
    initial = [broadcast_to(constant(0, FLOAT32), (batch, layer["unit"]))] * kind.states
    return unroll(step, driven, initial, backward=bool(prefix))[0]


def _sequence(kind: _Kind, layer: Layer) -> Value:
    batch, channels, steps, _ = layer.x.shape
    if channels != 1:
        raise layer.misfit("one channel")
    prefixes = ["", "reverse_"] if "bidirectional" in layer.properties and layer["bidirectional"] else [""]
    outputs = Concat(2)(*(_direction(kind, layer, prefix) for prefix in prefixes))
    kept: Dim = steps if layer["return_sequences"] else 1
    return reshape(move_axis(narrow(outputs, 0, steps - kept, kept), 0, 1), (batch, 1, kept, outputs.shape[2]))


def _one_step(kind: _Kind, layer: Layer) -> list[Value]:
    shape = (layer.batch, 1, 1, layer["unit"])
    if layer.x.shape[1:3] != (1, 1) or any(state.shape != shape for state in layer.inputs[1:]):
        raise layer.misfit(f"a flat input, and states of 1:1:{layer['unit']}")
    cell, (x, *states) = _Cell(layer, kind.gates), (reshape(v, (layer.batch, v.shape[3])) for v in layer.inputs)
    output, *others = (reshape(state, shape) for state in kind.step(cell, cell.driven(x), states))
    return [layer.dropout(output), *others]


for _name, _kind in _KINDS.items():
    _both_ways: Schema = {"bidirectional": (p.flag, False), "max_timestep": (p.count, None)} if _name == "lstm" else {}
    builds(_name, {**_kind.keys, **_both_ways, "return_sequences": (p.flag, False)})(
        functools.partial(_sequence, _kind)
    )
    builds(f"{_name}cell", _kind.keys, inputs=(_kind.states + 1,) * 2)(functools.partial(_one_step, _kind))


@builds(
    "zoneout_lstmcell",
    {
        **_GATED,
        "hidden_state_zoneout_rate": (p.fraction, 0.0),
        "cell_state_zoneout_rate": (p.fraction, 0.0),
        "max_timestep": (p.count, None),
        "timestep": (p.whole(0), None),
        "test": (p.flag, False),
    },
    inputs=(3, 3),
)
def _zoneout_lstmcell(layer: Layer) -> list[Value]:
    """In training, each element of a state keeps its old value with the given chance."""
    if layer["test"]:
        raise unsupported("'test = true', which reads the masks from the weight file,", "remove the key")
    return [
        where(layer.chance(new.shape, state) < layer[f"{state}_state_zoneout_rate"], old, new)
        for state, old, new in zip(("hidden", "cell"), layer.inputs[1:], _one_step(_KINDS["lstm"], layer))
    ]
