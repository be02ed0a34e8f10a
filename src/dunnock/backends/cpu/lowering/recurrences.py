"""Lowers recurrent layers."""

from __future__ import annotations

import math

import numpy as np

from dunnock.backends.cpu.gemm.float32 import Float32
from dunnock.backends.cpu.gemm.int8_weights import Int8Weights
from dunnock.backends.cpu.gemm.micro_kernel import MicroKernel, Panel, Tile
from dunnock.backends.cpu.kernels.recurrence import RecurrenceKernel, columns_of
from dunnock.backends.cpu.lowering.gemm import as_panels, as_scaled_bytes
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.lowering.views import View
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, TensorType
from dunnock.ops.primitives.recurrence import Recurrence

_MOST_VECTORS = 8
"""With one row, this many sums hide the latency of a multiply-add."""
_MOST_ROWS = 4


def _sharing(samples: Dim, threads: int) -> tuple[int, Dim]:
    """The rows of the tile, and the samples of a task. They go together only where every thread still gets a task."""
    if isinstance(samples, int):
        rows = min(max(samples // threads, 1), _MOST_ROWS)
        return rows, rows
    return _MOST_ROWS, dims.select(dims.at_least(samples, _MOST_ROWS * threads), _MOST_ROWS, 1)


def _panels(steps: Steps, weights: View, start: int, depth: int, count: int, tile: Tile) -> tuple[View, MicroKernel]:
    """Of `depth` rows and `count` columns, with the micro-kernel that reads them."""
    if (data := steps.data_of(weights)) is not None:
        data, key = data[:depth, start : start + count], (start, depth, count, tile)
        if narrow := as_scaled_bytes(steps, weights, data, key, tile):
            return narrow, Int8Weights()
        return steps.packed(weights, key, *Float32().packer(data, Panel(tile, 1, depth))), Float32()
    padded = steps.allocate(TensorType(FLOAT32, (depth, math.ceil(count / tile.columns) * tile.columns)))
    own = weights.narrow(0, 0, depth).narrow(1, start, count)
    steps.pad(own, steps.constant(np.zeros((), FLOAT32)), (0, 0), padded)
    return as_panels(steps, padded, tile.columns), Float32()


def lower_recurrence(steps: Steps, op: Recurrence, inputs: list[View], result: View) -> None:
    gates, weights, initial, parameters = inputs
    (_, samples, gate_count, units), (parameter_count, _) = gates.shape, parameters.shape
    assert isinstance(gate_count, int) and isinstance(units, int) and isinstance(parameter_count, int)
    rows, share = _sharing(samples, steps.threads)
    vectors = max(math.ceil(op.phases[0].gates * units / steps.unit.lanes), 1)
    tile = Tile(rows, math.ceil(vectors / math.ceil(vectors / _MOST_VECTORS)), steps.unit.lanes)
    history, gates = result if result.is_dense else steps.allocate(result.type), steps.with_adjacent_columns(gates)
    views, micros, start = [history, gates, steps.dense(initial), steps.dense(parameters)], [], 0
    for phase in op.phases:
        count = columns_of(phase, units)
        assert isinstance(count, int)
        panels, micro = _panels(steps, weights, start, phase.depth or units, count, tile)
        views.append(panels)
        micros.append(micro)
        start += phase.gates * units
    kernel = RecurrenceKernel(
        op.phases, tile, share, result.shape, gate_count, gates.strides[:3], parameter_count, tuple(micros)
    )
    steps.add(kernel, Operands(views, in_lockstep=[0]))
    steps.copy(history, result)
