"""Recurrent layers, and their cells as layers of one step."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from dunnock.formats.nntrainer import properties as p
from dunnock.formats.nntrainer.layers.activations import ACTIVATIONS
from dunnock.formats.nntrainer.layers.registry import WEIGHTED, Layer, activation, builds
from dunnock.formats.nntrainer.properties import REQUIRED, Schema
from dunnock.ir.dims import Dim
from dunnock.ir.problems import unsupported
from dunnock.ir.values import Value, where
from dunnock.ops.functions.rnn_cells import Activation, Cell, GruCell, LstmCell, RnnCell, recur, zero_state
from dunnock.ops.functions.rnn_tracing import joined
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import move_axis, narrow, reshape


@dataclass(frozen=True)
class _Kind:
    gates: str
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
    "rnn": _Kind("h", 1, _KEYS),
    "lstm": _Kind("ifco", 2, _GATED),
    "gru": _Kind("zrh", 1, {**_GATED, "reset_after": (p.flag, True)}),
}


def _cell(kind: _Kind, layer: Layer, x: Value, prefix: str = "") -> tuple[Cell, Value]:
    """Declares one direction's weights. Gives its cell, and what `x` and the biases add to the gates."""
    width = len(kind.gates) * layer["unit"]
    driven = MatMul()(x, layer.weight(f"{prefix}weight_ih", (x.shape[-1], width)))
    recurrent = layer.weight(f"{prefix}weight_hh", (layer["unit"], width))
    names = [] if layer["disable_bias"] else ["bias_h"] if layer["integrate_bias"] else ["bias_ih", "bias_hh"]
    biases = [layer.bias(prefix + name, width) for name in names]
    hidden = Activation.of(ACTIVATIONS[layer["hidden_state_activation"]])
    cell: Cell = RnnCell(recurrent=recurrent, activations=[hidden])
    if kind is not _KINDS["rnn"]:
        gate = Activation.of(ACTIVATIONS[layer["recurrent_activation"]])
        if kind is _KINDS["lstm"]:
            cell = LstmCell(recurrent=recurrent, activations=[gate, hidden, hidden], gates=kind.gates)
        else:
            after = layer["reset_after"]
            late = biases.pop() if after and len(biases) == 2 else None
            cell = GruCell(recurrent=recurrent, activations=[gate, hidden], resets_after=after, recurrent_bias=late)
    return cell, driven + sum(biases[1:], biases[0]) if biases else driven


def _direction(kind: _Kind, layer: Layer, prefix: str) -> Value:
    """[time, batch, unit]"""
    batch, _, steps, width = layer.x.shape
    cell, driven = _cell(kind, layer, reshape(layer.x, (batch, steps, width)), prefix)
    driven = move_axis(driven, 1, 0)
    dropout = (layer["dropout_rate"], f"{layer.name} {prefix}") if layer["dropout_rate"] else None
    firsts = [zero_state(driven, layer["unit"])] * kind.states
    return recur(cell, driven, firsts, backward=bool(prefix), dropout=dropout)[0]


def _sequence(kind: _Kind, layer: Layer) -> Value:
    batch, channels, steps, _ = layer.x.shape
    if channels != 1:
        raise layer.misfit("one channel")
    prefixes = ["", "reverse_"] if "bidirectional" in layer.properties and layer["bidirectional"] else [""]
    outputs = joined([_direction(kind, layer, prefix) for prefix in prefixes], 2)
    kept: Dim = steps if layer["return_sequences"] else 1
    return reshape(move_axis(narrow(outputs, 0, steps - kept, kept), 0, 1), (batch, 1, kept, outputs.shape[2]))


def _one_step(kind: _Kind, layer: Layer) -> list[Value]:
    shape = (layer.batch, 1, 1, layer["unit"])
    if layer.x.shape[1:3] != (1, 1) or any(state.shape != shape for state in layer.inputs[1:]):
        raise layer.misfit(f"a flat input, and states of 1:1:{layer['unit']}")
    x, *states = (reshape(value, (layer.batch, value.shape[3])) for value in layer.inputs)
    cell, driven = _cell(kind, layer, x)
    output, *others = (reshape(state, shape) for state in cell.step(driven, states))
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
        where(layer.uniform_noise(new.shape, state) < layer[f"{state}_state_zoneout_rate"], old, new)
        for state, old, new in zip(("hidden", "cell"), layer.inputs[1:], _one_step(_KINDS["lstm"], layer))
    ]
