"""Recurrent layers. Weights are [outputs, inputs], as for `linear`, with the gates' rows one after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias, Unpack

from dunnock.api.builder.call import Call, Stored
from dunnock.api.builder.core import Core
from dunnock.api.builder.products import bias_of
from dunnock.api.builder.tensor import Operand, Result, Tensor
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, TensorType
from dunnock.ir.values import Value, apply, as_value, cast, clip
from dunnock.ops.composites.quantization import Quantize
from dunnock.ops.functions import rnn_cells
from dunnock.ops.functions.rearranging import pick, split
from dunnock.ops.functions.rnn_cells import SIGMOID, Cell, LstmCell, RnnCell, Storage, recur
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import broadcast_to, move_axis, transpose, unsqueeze

Activation: TypeAlias = Literal["tanh", "sigmoid", "relu", "relu6", "none"]
_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "tanh": lambda x: apply("tanh", x),
    "sigmoid": lambda x: apply("sigmoid", x),
    "relu": lambda x: apply("maximum", x, 0),
    "relu6": lambda x: clip(x, 0, 6),
    "none": lambda x: x,
}


def _matrix(call: Call, given: Operand, role: str, x: Value, rows: Dim | None, columns: Dim) -> Value:
    """Transposed, to stand on the right."""
    value = call.parameter(given, role, x, rank=2)
    return transpose(call.shaped(value, (value.shape[0] if rows is None else rows, columns), role), (1, 0))


class _State:
    """A state that is quantised is rounded after every step, and given back as it came."""

    def __init__(self, call: Call, given: Operand | None, role: str, x: Value, shape: Sequence[Dim], limit: float):
        self._held = None if given is None else call.stored(given, role, rank=2)
        first = broadcast_to(as_value(0, x.dtype), shape) if given is None else call.parameter(given, role, x, rank=2)
        self.first = call.shaped(first, shape, role)
        held = None if self._held is None else TensorType(self._held.value.dtype, (), self._held.quantization)
        self.storage = Storage(call.number(f"the clip of {role}", limit, 0), held)

    def stored(self, call: Call, value: Value) -> Stored:
        if self._held is None:
            return call.store(value)
        dtype, quantization = self._held.value.dtype, self._held.quantization
        if quantization is None:
            is_asked = call.asked_dtype is not None or call.asked_quantization is not None
            return call.store(value) if is_asked else Stored(cast(value, dtype))
        quantization = replace(quantization, axis=quantization.axis and value.rank - 1)
        return Stored(Quantize(dtype, quantization)(cast(value, FLOAT32)), quantization)


def _steps_first(call: Call, x: Operand, batch_first: bool) -> Value:
    value = call.floating(x, min_rank=2)
    if value.rank > 3:
        call.refuse(f"x must have 2 or 3 axes, but is {value.type}", spoils_shapes=True)
    if value.rank == 2:
        return unsqueeze(value, [0])
    return move_axis(value, 1, 0) if call.flag("batch_first", batch_first) else value


def _activation(call: Call, name: Activation) -> rnn_cells.Activation:
    return rnn_cells.Activation.of(_ACTIVATIONS[call.choice("activation", name, _ACTIVATIONS)])


def _run(
    call: Call, cell: Cell, driven: Value, held: Sequence[_State], x: Operand, batch_first: bool, reverse: bool
) -> tuple[Tensor, ...]:
    firsts, backward = [each.first for each in held], call.flag("reverse", reverse)
    if getattr(x, "ndim", 0) == 2:
        lasts = cell.step(pick(driven, 0, 0), firsts)
        outputs = lasts[0]
    else:
        outputs, lasts = recur(cell, driven, firsts, backward=backward)
        outputs = move_axis(outputs, 0, 1) if batch_first else outputs
    return call.give(held[0].stored(call, outputs), *(each.stored(call, last) for each, last in zip(held, lasts)))


class Recurrent(Core):
    def rnn(
        self,
        x: Operand,
        input_weights: Operand,
        recurrent_weights: Operand,
        bias: Operand | None = None,
        /,
        *,
        state: Operand | None = None,
        activation: Activation = "tanh",
        batch_first: bool = False,
        reverse: bool = False,
        **result: Unpack[Result],
    ) -> tuple[Tensor, ...]:
        """The outputs and the last state. `x` is [time, batch, features], or for one step [batch, features]."""
        with self._call("rnn", result) as call:
            steps, function = _steps_first(call, x, batch_first), _activation(call, activation)
            driving = _matrix(call, input_weights, "input_weights", steps, None, steps.shape[-1])
            units = driving.shape[1]
            recurrent = _matrix(call, recurrent_weights, "recurrent_weights", steps, units, units)
            driven, offsets = MatMul()(steps, driving), bias_of(call, bias, steps, units, x, input_weights, 0)
            held = _State(call, state, "state", steps, (steps.shape[1], units), 0)
            cell = RnnCell(recurrent=recurrent, activations=[function], storage={0: held.storage})
            return _run(call, cell, driven if offsets is None else driven + offsets, [held], x, batch_first, reverse)

    def lstm(
        self,
        x: Operand,
        input_weights: Operand,
        recurrent_weights: Operand,
        bias: Operand | None = None,
        /,
        *,
        state: Operand | None = None,
        cell: Operand | None = None,
        coupled: bool = False,
        peepholes: Operand | None = None,
        norm_scales: Operand | None = None,
        projection: Operand | None = None,
        projection_bias: Operand | None = None,
        cell_clip: float = 0,
        state_clip: float = 0,
        activation: Activation = "tanh",
        batch_first: bool = False,
        reverse: bool = False,
        **result: Unpack[Result],
    ) -> tuple[Tensor, ...]:
        """The outputs, the last state and the last cell. `x` is as for `rnn`.

        The gates come as input, forget, cell, output; `coupled` has no input gate, and uses one less the forget gate.
        `peepholes` has a part for each gate but the cell's. With `norm_scales`, each gate is layer-normalised before
        its bias. A clip of 0 is none. States that are given quantised are stored so after each step.
        """
        with self._call("lstm", result) as call:
            steps, count = _steps_first(call, x, batch_first), 3 if call.flag("coupled", coupled) else 4
            driving = _matrix(call, input_weights, "input_weights", steps, None, steps.shape[-1])
            units, width, batch = driving.shape[1] // count, driving.shape[1], steps.shape[1]
            if isinstance(width, int) and width % count:
                call.refuse(f"its {width} rows of weights do not divide into {count} gates", spoils_shapes=True)
            projecting = None if projection is None else _matrix(call, projection, "projection", steps, None, units)
            size = units if projecting is None else projecting.shape[1]

            gates = "ifco"[-count:]

            def by_gate(given: Operand | None, role: str, letters: str) -> dict[str, Value]:
                if given is None:
                    return {}
                whole = call.shaped(call.parameter(given, role, steps), [len(letters) * units], role)
                return dict(zip(letters, split(whole, 0, [units] * len(letters))))

            offsets = bias_of(call, bias, steps, width, x, input_weights, 0)
            biases = [as_value(0, steps.dtype)] * count if offsets is None else split(offsets, 0, [units] * count)
            gains, function = by_gate(norm_scales, "norm_scales", gates), _activation(call, activation)
            held = (
                _State(call, state, "state", steps, (batch, size), state_clip),
                _State(call, cell, "cell", steps, (batch, units), cell_clip),
            )
            step = LstmCell(
                recurrent=_matrix(call, recurrent_weights, "recurrent_weights", steps, width, size),
                activations=[SIGMOID, function, function],
                gates=gates,
                peepholes=by_gate(peepholes, "peepholes", gates.replace("c", "")),
                norms=dict(zip(gains, zip(gains.values(), biases))),
                projection=projecting,
                projection_bias=bias_of(call, projection_bias, steps, size, 0, 0, 0),
                storage={number: each.storage for number, each in enumerate(held)},
            )
            driven = MatMul()(steps, driving)
            driven = driven if offsets is None or gains else driven + offsets
            return _run(call, step, driven, held, x, batch_first, reverse)
