"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Callable

from dunnock.formats.onnx.writer.standard import LaterOutput, Standard, Subgraph
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.graph import Graph
from dunnock.ir.types import TensorType
from dunnock.ir.values import Value, constant
from dunnock.ops.composites.fused import compute_formula
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import Concat, narrow, pad, reshape
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.ops.primitives.sources import Input


def _blocks(x: Value, axis: int, width: Dim) -> list[Value]:
    count = x.shape[axis] // width
    assert isinstance(count, int)
    return [narrow(x, axis, place * width, width) for place in range(count)]


def _step(op: Recurrence, weights: Value, parameters: Value, states: list[Value], gates: Value) -> list[Value]:
    """The states after one step. Each, like each gate, is [sample, unit]."""
    states, units, done = list(states), weights.shape[0], 0
    for phase in op.phases:
        products = matmul(states[phase.source], narrow(weights, 1, done * units, phase.gates * units))
        given, done = [*_blocks(gates, 1, units), *_blocks(products, 1, units)], done + phase.gates
        for update in phase.updates:
            operands = [*given, *states, *_blocks(parameters, 0, 1)]
            states[update.state] = compute_formula(update.formula, operands, constant, lambda op, *inputs: op(*inputs))
    return states


class RecurrenceWriter:
    """`lower` turns a whole graph into `Standard` nodes."""

    def __init__(self, lower: Callable[[Graph], Graph]) -> None:
        self._lower = lower

    def __call__(self, node: Value) -> Value | None:
        return self._scan(node.op, node, *node.inputs) if isinstance(node.op, Recurrence) else None

    def _scan(
        self, op: Recurrence, node: Value, gates: Value, weights: Value, initial: Value, parameters: Value
    ) -> Value:
        (steps, samples, count, units), width = gates.shape, initial.shape[1] * initial.shape[2]
        rows = reshape(gates, (steps, samples, count * units))
        if dims.at_least(steps, 1) != 1:  # ONNX Runtime cannot scan nothing.
            rows = pad(rows, (0, 0, 0), (1, 0, 0))
        carried = [weights, parameters, reshape(initial, (samples, width))]
        types = [*(value.type for value in carried), TensorType(rows.dtype, rows.shape[1:])]
        inputs = [Input(f"input_{place}", type)() for place, type in enumerate(types)]
        states = Concat(1)(*_step(op, inputs[0], inputs[1], _blocks(inputs[2], 1, units), inputs[3]))
        outputs = {f"output_{place}": value for place, value in enumerate([*inputs[:2], states, states])}
        named = {f"input_{place}": value for place, value in enumerate(inputs)}
        body = Subgraph(self._lower(Graph(named, outputs)), captures=False)
        scan = Standard("Scan", (("body", body), ("num_scan_inputs", 1)), weights.type, 4)(*carried, rows)
        scan.origins = node.origins
        history = LaterOutput(3, TensorType(node.dtype, (rows.shape[0], samples, width)))(scan)
        return reshape(narrow(history, 0, 0, steps), node.shape)
