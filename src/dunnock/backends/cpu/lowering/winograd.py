"""Lowers a 3x3 convolution to Winograd's method, with the weights in the forms that its kernel reads."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dunnock.backends.cpu.gemm.accumulators import WORD_BYTES
from dunnock.backends.cpu.gemm.float32 import drop_subnormals
from dunnock.backends.cpu.gemm.micro_kernel import Panel
from dunnock.backends.cpu.kernels.outliers import TAPS, are_even
from dunnock.backends.cpu.kernels.winograd import WinogradKernel
from dunnock.backends.cpu.kernels.winograd_transforms import transforms_for
from dunnock.backends.cpu.lowering.gemm import as_panels, lower_matmul
from dunnock.backends.cpu.lowering.reductions import lower_reduce
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.cpu.lowering.tuning import WinogradPlan
from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.views import View
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT32, Array, TensorType
from dunnock.ir.values import Elementwise, Value, data_of
from dunnock.ops.composites.fused import Call, Read
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.reduction import Reduce
from dunnock.ops.window import Window
from dunnock.passes.rewrite import Rewriter
from dunnock.passes.rounding import exact_nodes, may_sum_exactly

_MOST_KEPT_BYTES = 1 << 20
"""Of taps that are kept beside their points. Keeping all would add nearly half to ResNet-18's memory."""
_MAGNITUDE = (Read(0), Call(Elementwise("abs"), (0,)))


@dataclass(frozen=True)
class DirectConv(Conv):
    """One whose last bit matters, and which Winograd's method would round differently."""


def keep_exact_convolutions(graph: Graph) -> Graph:
    def keep(node: Value) -> Value | None:
        return DirectConv(**vars(node.op))(*node.inputs) if type(node.op) is Conv and _takes_weights(node) else None

    # A training step compares every layer's result with 0, for the gradient of its ReLU.
    if graph.updates or not any(map(_takes_weights, graph.nodes)):
        return graph
    return Rewriter(graph).apply([keep], spared=set(graph.nodes) - exact_nodes(graph))


def _takes_weights(node: Value) -> bool:
    """Constant weights are judged by their values."""
    return isinstance(node.op, Conv) and data_of(node.inputs[1]) is None


@dataclass(frozen=True)
class WinogradWeights:
    """What `WinogradKernel` has slots for."""

    points: View
    peaks: View
    taps: View | None


def prepare_weights(steps: Steps, plan: WinogradPlan, weights: View) -> WinogradWeights | None:
    """None for constants that would spoil every tile, or whose sums may be exact: the points hold sixths."""
    data = steps.data_of(weights)
    return _transformed_in_each_run(steps, plan, weights) if data is None else _transformed(steps, plan, weights, data)


def _transformed_in_each_run(steps: Steps, plan: WinogradPlan, weights: View) -> WinogradWeights:
    taps, transform = as_panels(steps, weights, plan.tile.columns), transforms_for(plan.side, FLOAT32).filter
    panels, _, _, channels, columns = taps.shape
    rows = taps.reshape((panels, TAPS, channels * columns))
    assert rows is not None
    points = steps.allocate(TensorType(FLOAT32, (panels, len(transform), channels * columns)))
    lower_matmul(steps, MatMul(), steps.constant(transform), rows, Epilogue(points))
    peaks = steps.allocate(TensorType(FLOAT32, (1, 3, 3, channels, 1)))
    lower_reduce(steps, Reduce("maximum", (0, 4)), _MAGNITUDE, [taps], taps.shape, Epilogue(peaks))
    return WinogradWeights(points, peaks, taps)


def _is_pruned(data: Array) -> bool:
    """Whether some filter has zeros among the other taps of a channel. They would not come back from points as 0."""
    return not data.all() and bool((data.any((0, 1)) & ~data.all((0, 1))).any())


def _transformed(steps: Steps, plan: WinogradPlan, weights: View, data: Array) -> WinogradWeights | None:
    peaks = np.maximum(data.max(-1), -data.min(-1)).astype(FLOAT32)
    if not are_even(peaks) or (data.dtype == FLOAT32 and may_sum_exactly(data)):
        return None
    columns, transform = plan.tile.columns, transforms_for(plan.side, data.dtype).filter
    channels, filters = data.shape[-2:]

    def fill(packed: Array) -> None:
        for panel, destination in enumerate(packed):
            taps = np.zeros((3, 3, channels, columns), FLOAT32)
            part = data[..., panel * columns : (panel + 1) * columns]
            taps[..., : part.shape[-1]] = part
            points = transform @ taps.reshape(TAPS, -1)
            drop_subnormals(points)
            destination.view(data.dtype)[...] = points

    shape = (math.ceil(filters / columns), len(transform), channels * columns * data.itemsize // WORD_BYTES)
    points = steps.packed(weights, ("winograd", plan.side, columns), shape, fill)
    keeps_taps = data.dtype != FLOAT32 or data.nbytes <= _MOST_KEPT_BYTES or _is_pruned(data)
    packer = plan.micro.packer(data, Panel(plan.tile, TAPS, channels))
    taps = steps.packed(weights, ("taps", columns), *packer) if keeps_taps else None
    return WinogradWeights(points, steps.constant(peaks), taps)


def lower_winograd(
    steps: Steps, plan: WinogradPlan, window: Window, x: View, weights: WinogradWeights, epilogue: Epilogue
) -> None:
    x, operands = steps.with_adjacent_columns(x), Operands()
    channels, filters = x.shape[-1], epilogue.result.shape[-1]
    assert isinstance(channels, int) and isinstance(filters, int)
    kernel = WinogradKernel(
        side=plan.side,
        micro=plan.micro,
        tile=plan.tile,
        block=plan.block,
        source_slot=operands.slot(x),
        source_strides=x.strides[:-1],
        extents=x.shape[:-1],
        before=tuple(axis.before for axis in window),
        positions=epilogue.result.shape[1:3],
        channels=channels,
        filters=filters,
        weights_slot=operands.slot(weights.points),
        peaks_slot=operands.slot(weights.peaks),
        taps_slot=None if weights.taps is None else operands.slot(weights.taps),
        prefetches=plan.prefetches,
        output=operands.output(epilogue, 3),
    )
    steps.add(kernel, operands)
