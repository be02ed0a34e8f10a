"""Recurrent layers, step by step or as a loop. TFLite's own have few of the cells, and no state but a variable's."""

from __future__ import annotations

from dataclasses import replace

from dunnock.formats.tflite.writer.builtin import builtin, vector
from dunnock.ir.graph import ancestry
from dunnock.ir.types import INT32, TensorType
from dunnock.ir.values import Value, constant
from dunnock.ops.control import Body, Loop, results_of
from dunnock.ops.functions.rnn_steps import as_history, first_states, operands_of, step_of, unrolled
from dunnock.ops.primitives.movement import Concat, broadcast_to, reshape, unsqueeze
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.ops.primitives.sources import Input

_MOST_UNROLLED_STEPS = 128


def write_recurrence(node: Value) -> Value | None:
    if not isinstance(node.op, Recurrence):
        return None
    op, steps = replace(node.op, dropout=None), node.shape[0]
    is_short = isinstance(steps, int) and 0 < steps <= _MOST_UNROLLED_STEPS
    return (unrolled if is_short else _looped)(op, *node.inputs)


def _looped(op: Recurrence, gates: Value, weights: Value, initial: Value, parameters: Value) -> Value:
    steps, samples, count, units = gates.shape
    firsts = first_states(op, initial)
    blanks = [broadcast_to(constant(0, gates.dtype), (steps, *first.shape)) for first in firsts]
    given = [x for x in (weights, parameters) if any(isinstance(node.op, Input) for node in ancestry([x]))]
    unchanged = [vector([steps]), reshape(gates, (steps, samples, count * units)), *given]
    arguments = [vector([0]), *blanks, *firsts, *unchanged]

    def inputs() -> list[Value]:
        return [Input(str(place), TensorType(x.dtype, x.shape))() for place, x in enumerate(arguments)]

    tested = inputs()
    condition = Body(tested, [tested[0] < tested[-len(unchanged)]])
    time, *carried = taken = inputs()
    histories, states = carried[: len(firsts)], carried[len(firsts) : 2 * len(firsts)]
    _, rows, *inner = passed = carried[2 * len(firsts) :]
    operands = (dict(zip(given, inner)).get(x, x) for x in (weights, parameters))
    row = builtin("GATHER", rows.type.with_shape(rows.shape[1:]), rows, reshape(time, ()), axis=0)
    states = step_of(op, units, *operands_of(op, *operands))(row, states)
    start = Concat(0)(time, constant([0, 0], INT32))
    histories = [
        builtin("DYNAMIC_UPDATE_SLICE", x.type, x, unsqueeze(new, [0]), start) for x, new in zip(histories, states)
    ]
    body = Body(taken, [time + 1, *histories, *states, *passed])
    return as_history(results_of(Loop(condition, body)(*arguments))[1 : 1 + len(firsts)], units)
