"""Lowers recurrent layers."""

from __future__ import annotations

import math

import numpy as np

from dunnock.backends.cpu.gemm.micro_kernel import Tile
from dunnock.backends.cpu.kernels.recurrence import RecurrenceKernel, columns_of
from dunnock.backends.cpu.lowering import tuning
from dunnock.backends.cpu.lowering.gemm import as_panels
from dunnock.backends.cpu.lowering.packing import byte_weight_packer, plain_packer
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.lowering.views import View
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, TensorType
from dunnock.ops.primitives.recurrence import Recurrence

_MOST_VECTORS = 8
"""With one row, this many sums hide the latency of a multiply-add."""
_MOST_ROWS = 4


def _tile(steps: Steps, samples: Dim, columns: int) -> Tile:
    """Samples share each load of the weights, where there are sure to be enough for every thread."""
    rows = min(max(samples // steps.threads, 1), _MOST_ROWS) if isinstance(samples, int) else 1
    most = _MOST_VECTORS if rows == 1 else min((steps.unit.registers - 1) // (rows + 1), _MOST_VECTORS)
    vectors = max(math.ceil(columns / steps.unit.lanes), 1)
    return Tile(rows, math.ceil(vectors / math.ceil(vectors / most)), steps.unit.lanes)


def _panels(steps: Steps, weights: View, start: int, depth: int, count: int, tile: Tile) -> tuple[View, bool]:
    """Of `depth` rows and `count` columns; and whether they hold bytes."""
    if (data := steps.data_of(weights)) is not None:
        data, key = data[:depth, start : start + count], (start, depth, count, tile)
        if tile.rows == 1 and data.nbytes > tuning.FIRST_CACHE_BYTES and (packer := byte_weight_packer(data, tile)):
            return steps.packed(weights, ("bytes", *key), *packer), True
        return steps.packed(weights, key, *plain_packer(data, 1, tile)), False
    padded = steps.allocate(TensorType(FLOAT32, (depth, math.ceil(count / tile.columns) * tile.columns)))
    own = weights.narrow(0, 0, depth).narrow(1, start, count)
    steps.pad(own, steps.constant(np.zeros((), FLOAT32)), (0, 0), padded)
    return as_panels(steps, padded, tile.columns), False


def lower_recurrence(steps: Steps, op: Recurrence, inputs: list[View], result: View) -> None:
    gates, weights, initial, parameters = inputs
    (_, samples, gate_count, units), (parameter_count, _) = gates.shape, parameters.shape
    assert isinstance(gate_count, int) and isinstance(units, int) and isinstance(parameter_count, int)
    tile = _tile(steps, samples, op.phases[0].gates * units)
    history, gates = result if result.is_dense else steps.allocate(result.type), steps.with_adjacent_columns(gates)
    views, has_bytes, start = [history, gates, steps.dense(initial), steps.dense(parameters)], [], 0
    for phase in op.phases:
        count = columns_of(phase, units)
        assert isinstance(count, int)
        panels, holds_bytes = _panels(steps, weights, start, phase.depth or units, count, tile)
        views.append(panels)
        has_bytes.append(holds_bytes)
        start += phase.gates * units
    strides = gates.strides[:3]
    kernel = RecurrenceKernel(op.phases, tile, result.shape, gate_count, strides, parameter_count, tuple(has_bytes))
    steps.add(kernel, Operands(views, in_lockstep=[0]))
    steps.copy(history, result)
