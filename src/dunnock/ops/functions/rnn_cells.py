"""Recurrent cells, and unrolling one over a sequence of fixed length."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from dunnock.ir.errors import error
from dunnock.ir.values import Value, apply
from dunnock.ops.composites.normalization import Standardize
from dunnock.ops.functions.rearranging import split
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Concat, narrow, reshape, unsqueeze

_NORM_EPSILON = 1e-8
_MOST_STEPS = 1 << 14


def unroll(
    cell: Callable[[Value, list[Value]], list[Value]], driven: Value, states: list[Value], *, backward: bool = False
) -> tuple[Value, list[Value]]:
    """The first state after every step, and the last states.

    `driven` is [time, batch, features]: all that the inputs contribute, computed for the whole sequence at once.
    """
    length = driven.shape[0]
    if not isinstance(length, int) or not 1 <= length <= _MOST_STEPS:
        raise error(
            f"its sequence must have a fixed length from 1 to {_MOST_STEPS}, but has {length}",
            "export the model with a fixed sequence length, and feed a long sequence in pieces",
        )
    direction, outputs = -1 if backward else 1, []
    for time in range(length)[::direction]:
        states = cell(reshape(narrow(driven, 0, time, 1), driven.shape[1:]), states)
        outputs.append(unsqueeze(states[0], [0]))
    return Concat(0)(*outputs[::direction]), states


@dataclass(frozen=True)
class Gate:
    """With a `gain`, the gate is layer-normalised before its bias."""

    bias: Value
    peephole: Value | None = None
    gain: Value | None = None

    def __call__(self, total: Value, cell: Value) -> Value:
        if self.peephole is not None:
            total = total + cell * self.peephole
        if self.gain is not None:
            total = Standardize((1,), _NORM_EPSILON)(total) * self.gain
        return total + self.bias


def _unchanged(x: Value) -> Value:
    return x


@dataclass(frozen=True, kw_only=True)
class LstmCell:
    """One step. The states are the output and the cell, each [batch, units].

    `gates`, and the columns of `recurrent`, come as input, forget, cell, output. With only the last three, the input
    gate is one less the forget gate. `keep_cell` and `keep_output` clip or round each new state.
    """

    gates: tuple[Gate, ...]
    recurrent: Value
    activation: Callable[[Value], Value]
    projection: Value | None = None
    projection_bias: Value | None = None
    keep_cell: Callable[[Value], Value] = _unchanged
    keep_output: Callable[[Value], Value] = _unchanged

    def __call__(self, driven: Value, states: list[Value]) -> list[Value]:
        output, cell = states
        totals = split(driven + MatMul()(output, self.recurrent), 1, [cell.shape[1]] * len(self.gates))
        *admitted, kept, candidate = (gate(total, cell) for gate, total in zip(self.gates[:-1], totals))
        kept = apply("sigmoid", kept)
        admits = apply("sigmoid", admitted[0]) if admitted else 1 - kept
        cell = self.keep_cell(cell * kept + self.activation(candidate) * admits)
        output = apply("sigmoid", self.gates[-1](totals[-1], cell)) * self.activation(cell)
        if self.projection is not None:
            output = MatMul()(output, self.projection)
        if self.projection_bias is not None:
            output = output + self.projection_bias
        return [self.keep_output(output), cell]
