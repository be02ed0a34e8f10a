"""Lowers recurrent layers."""

from __future__ import annotations

import math

import numpy as np

from dunnock.backends.cpu.gemm.micro_kernel import Tile
from dunnock.backends.cpu.kernels.recurrence import RecurrenceKernel
from dunnock.backends.cpu.lowering.gemm import as_panels
from dunnock.backends.cpu.lowering.packing import plain_packer
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.lowering.views import View
from dunnock.ir.types import FLOAT32, TensorType
from dunnock.ops.primitives.recurrence import Recurrence

_MOST_VECTORS = 8
"""With one row, this many sums hide the latency of a multiply-add."""


def _phase_weights(steps: Steps, weights: View, start: int, count: int, tile: Tile) -> View:
    if (data := steps.data_of(weights)) is not None:
        return steps.packed(weights, (start, count, tile), *plain_packer(data[:, start : start + count], 1, tile))
    depth, panels = weights.shape[0], math.ceil(count / tile.columns)
    padded = steps.allocate(TensorType(FLOAT32, (depth, panels * tile.columns)))
    steps.pad(weights.narrow(1, start, count), steps.constant(np.zeros((), FLOAT32)), (0, 0), padded)
    return as_panels(steps, padded, tile.columns)


def lower_recurrence(steps: Steps, op: Recurrence, inputs: list[View], result: View) -> None:
    gates, weights, initial, parameters = inputs
    (gate_count, units), (parameter_count, _) = gates.shape[2:], parameters.shape
    assert isinstance(gate_count, int) and isinstance(units, int) and isinstance(parameter_count, int)
    lanes = steps.unit.lanes
    tile = Tile(1, min(max(math.ceil(op.phases[0].gates * units / lanes), 1), _MOST_VECTORS), lanes)
    history, gates = result if result.is_dense else steps.allocate(result.type), steps.with_adjacent_columns(gates)
    views, start = [history, gates, steps.dense(initial), steps.dense(parameters)], 0
    for phase in op.phases:
        views.append(_phase_weights(steps, weights, start, phase.gates * units, tile))
        start += phase.gates * units
    kernel = RecurrenceKernel(op.phases, tile, result.shape, gate_count, gates.strides[:3], parameter_count)
    steps.add(kernel, Operands(views, in_lockstep=[0]))
    steps.copy(history, result)
