"""A recurrent layer step by step, in ordinary operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from dunnock.ir.dims import Dim
from dunnock.ir.errors import error
from dunnock.ir.values import Value, constant
from dunnock.ops.composites.dropout import dropped
from dunnock.ops.composites.fused import compute_formula
from dunnock.ops.composites.normalization import Standardize
from dunnock.ops.functions.rearranging import pick
from dunnock.ops.functions.rnn_tracing import joined
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Concat, Slice, broadcast_to, narrow, reshape, resized, unsqueeze
from dunnock.ops.primitives.recurrence import Recurrence

Step: TypeAlias = Callable[[Value, list[Value]], list[Value]]
"""Gives the new states from a row of the sequence and the old states. Each is [sample, features]."""

_MOST_STEPS = 1 << 14


def unroll(step: Step, rows: Value, states: list[Value], dropout: tuple[float, str] | None = None) -> list[Value]:
    """Each state after every step of `rows`, as [step, sample, unit]."""
    length = rows.shape[0]
    if not isinstance(length, int) or not 1 <= length <= _MOST_STEPS:
        raise error(
            f"it is computed step by step, so it needs a fixed length from 1 to {_MOST_STEPS}, but has {length}",
            "fix the length with shapes=, and feed a long sequence in pieces",
        )
    history = []
    for time in range(length):
        states = step(pick(rows, 0, time), states)
        if dropout is not None:
            rate, name = dropout
            states[0] = dropped(states[0], rate, f"{name}{time}")
        history.append([unsqueeze(state, [0]) for state in states])
    return [Concat(0)(*column) for column in zip(*history)]


def first_states(op: Recurrence, initial: Value) -> list[Value]:
    """Each as [sample, unit], with only the units that it uses."""
    samples, _, units = initial.shape
    widths = {update.state: phase.width or units for phase in op.phases for update in phase.updates}
    parts = (narrow(initial, 1, state, 1) for state in range(len(widths)))
    return [resized(reshape(part_of(part) or part, (samples, units)), 1, widths[n]) for n, part in enumerate(parts)]


def operands_of(op: Recurrence, weights: Value, parameters: Value) -> tuple[list[Value], list[Value]]:
    """The matrix of each phase, and the parameters as vectors."""
    count, units = parameters.shape
    assert isinstance(count, int)
    matrices, start = [], 0
    for phase in op.phases:
        columns = phase.gates * units if phase.gates > 1 else phase.width or units
        matrices.append(narrow(narrow(weights, 1, start * units, columns), 0, 0, phase.depth or units))
        start += phase.gates
    return matrices, [pick(parameters, 0, row) for row in range(count)]


def step_of(op: Recurrence, units: Dim, matrices: Sequence[Value], vectors: Sequence[Value]) -> Step:
    """A row holds the gates side by side. The states are as `first_states` gives them."""

    def gates_in(x: Value, count: Dim, width: Dim) -> list[Value]:
        assert isinstance(count, int)
        return [narrow(x, 1, gate * units, width) for gate in range(count)]

    def step(row: Value, states: list[Value]) -> list[Value]:
        states = list(states)
        for phase, matrix in zip(op.phases, matrices):
            width = phase.width or units
            product = MatMul()(resized(states[phase.source], 1, matrix.shape[0]), matrix)
            gates = [*gates_in(row, row.shape[1] // units, width), *gates_in(product, phase.gates, width)]
            settings = [narrow(vector, 0, 0, width) for vector in vectors]
            for update in phase.updates:
                operands = [*gates, *(resized(state, 1, width) for state in states), *settings]
                new = compute_formula(update.formula, operands, constant, lambda each, *inputs: each(*inputs))
                new = broadcast_to(new, (row.shape[0], width))
                states[update.state] = new if update.epsilon is None else Standardize((1,), update.epsilon)(new)
        return states

    return step


def as_history(states: Sequence[Value], units: Dim) -> Value:
    """What a `Recurrence` gives, from each state as [step, sample, unit]."""
    return joined([unsqueeze(resized(state, 2, units), [2]) for state in states], 2)


def unrolled(op: Recurrence, gates: Value, weights: Value, initial: Value, parameters: Value) -> Value:
    steps, samples, count, units = gates.shape
    step = step_of(op, units, *operands_of(op, weights, parameters))
    rows = reshape(gates, (steps, samples, count * units))
    return as_history(unroll(step, rows, first_states(op, initial), op.dropout), units)


def part_of(node: Value) -> Value | None:
    """The operand of a concatenation that a slice takes out again."""
    if not isinstance(op := node.op, Slice) or op.step != 1 or node.inputs[0].op != Concat(op.axis):
        return None
    start: Dim = 0
    for part in node.inputs[0].inputs:
        if start == op.start and part.shape == node.shape:
            return part
        start += part.shape[op.axis]
    return None
