"""Lowers convolution and pooling, each to the kernel that suits its shape."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import numpy as np

from dunnock.backends.cpu.gemm.kernel import Border, Im2col
from dunnock.backends.cpu.gemm.micro_kernel import Unpacked
from dunnock.backends.cpu.kernels.window import WindowKernel
from dunnock.backends.cpu.lowering import tuning
from dunnock.backends.cpu.lowering.bias import split_bias
from dunnock.backends.cpu.lowering.gemm import add_gemm, float_micro_kernel
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.cpu.lowering.winograd import DirectConv, lower_winograd, prepare_weights
from dunnock.backends.cpu.target import VectorUnit
from dunnock.backends.lowering.axes import Axes
from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.views import View
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT16, FLOAT32, INT8, UINT8, DType, TensorType
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.movement import Transpose
from dunnock.ops.window import Window, border

_LEAST_UNPADDED_DEPTH, _LEAST_UNPADDED_BYTES = 8, 128
"""With fewer channels, checking each tap against the border costs more than copying the input into a padded one."""
_RUN = 7


def lower_window(
    steps: Steps,
    function: Literal["add", "maximum"],
    window: Window,
    x: View,
    epilogue: Epilogue,
    weights: View | None = None,
    zero_point: int | None = None,
) -> None:
    x, operands, bias = steps.with_adjacent_columns(x), Operands(), None
    if weights is not None and steps.unit.multiplies_by_lane and (split := split_bias(steps, epilogue)):
        bias, epilogue = steps.constant(split[0]), split[1]
    kernel = WindowKernel(
        function=function,
        window=window,
        dtype=x.dtype,
        source_slot=operands.slot(x),
        source_strides=x.strides[:-1],
        extents=x.shape[:-1],
        channels=x.shape[-1],
        weights_slot=None if weights is None else operands.slot(steps.dense(weights)),
        bias_slot=None if bias is None else operands.slot(bias),
        zero_point=zero_point,
        run=_RUN,
        output=operands.output(epilogue, len(x.shape) - 1),
    )
    steps.add(kernel, operands)


def winograd_plan(
    unit: VectorUnit, op: Conv, result: TensorType, depth: int, is_constant: bool, direct_speed: float = 1
) -> tuning.WinogradPlan | None:
    is_plain_3x3 = [(axis.size, axis.stride, axis.dilation) for axis in op.window] == [(3, 1, 1)] * 2
    if op.groups > 1 or not is_plain_3x3 or isinstance(op, DirectConv):
        return None
    batch, height, width, filters = result.shape
    assert isinstance(filters, int)
    return tuning.choose_winograd(
        unit,
        float_micro_kernel(result.dtype, depth),
        height,
        width,
        depth,
        filters,
        is_constant=is_constant,
        is_batched=batch != 1,
        direct_speed=direct_speed,
    )


def lower_conv(steps: Steps, op: Conv, x: View, weights: View, epilogue: Epilogue) -> None:
    depth, filters = weights.shape[-2:]
    assert isinstance(depth, int) and isinstance(filters, int)
    x = replace(x, shape=(*x.shape[:-1], depth * op.groups))
    zero_point = op.zero_point if x.dtype == UINT8 else None
    if op.is_depthwise(weights.shape) and weights.dtype != INT8:
        lower_window(steps, "add", op.window, x, epilogue, weights, zero_point)
        return
    if (
        x.dtype in (FLOAT32, FLOAT16)
        and (
            plan := winograd_plan(
                steps.unit, op, x.type.with_shape(epilogue.result.shape), depth, steps.data_of(weights) is not None
            )
        )
        and (prepared := prepare_weights(steps, plan, weights))
    ):
        lower_winograd(steps, plan, op.window, x, prepared, epilogue)
        return
    lower_direct(steps, *prepare_direct(steps, op, x, weights), weights, epilogue)


def _padded_copy(steps: Steps, window: Window, x: View, zero_point: int | None) -> View:
    """Float channels that lie in planes stay so, which keeps the copy a matter of whole lines."""
    pad, rank = border(window), len(x.shape)
    is_planar = x.strides[-1] != 1 and zero_point is None
    turn = Transpose((0, rank - 1, *range(1, rank - 1)) if is_planar else tuple(range(rank)))
    shape = tuple(pad.before[axis] + x.shape[axis] + pad.after[axis] for axis in turn.order)
    padded, zero = steps.allocate(x.type.with_shape(shape)), steps.constant(np.asarray(zero_point or 0, x.dtype))
    steps.pad(x.transpose(turn.order), zero, [pad.before[axis] for axis in turn.order], padded)
    return padded.transpose(turn.inverse)


def checks_border(op: Conv, depth: int, dtype: DType) -> bool:
    """Whether the kernel finds the padding itself."""
    least = _LEAST_UNPADDED_BYTES if dtype == UINT8 else _LEAST_UNPADDED_DEPTH
    return depth >= least and any(axis.is_padded for axis in op.window)


def prepare_direct(steps: Steps, op: Conv, x: View, weights: View) -> tuple[Conv, View]:
    """Make the copy of the input that a direct convolution needs, if any."""
    depth, zero_point = weights.shape[-2], op.zero_point if x.dtype == UINT8 else None
    assert isinstance(depth, int)
    x = replace(x, shape=(*x.shape[:-1], depth * op.groups))
    if any(axis.is_padded for axis in op.window) and not checks_border(op, depth, x.dtype):
        unpadded = replace(op, window=tuple(axis.unpadded() for axis in op.window))
        return unpadded, _padded_copy(steps, op.window, x, zero_point)
    return op, steps.with_adjacent_columns(x) if depth >= _LEAST_UNPADDED_DEPTH or zero_point is not None else x


def lower_direct(steps: Steps, op: Conv, x: View, weights: View, epilogue: Epilogue) -> None:
    """After `prepare_direct`."""
    window = op.window
    positions = epilogue.result.shape[1:-1]
    zero_point = op.zero_point if x.dtype == UINT8 else None
    is_padded = any(axis.is_padded for axis in window)
    depth = weights.shape[-2]
    columns = weights.shape[-1] // op.groups
    spatial = list(zip(window, x.strides[1:]))
    taps = Axes(tuple(axis.size for axis in window), tuple(axis.dilation * stride for axis, stride in spatial))
    run: Dim = depth
    stride = x.strides[-1]
    if not is_padded:
        merged = Axes.of((*taps.extents, depth), (*taps.strides, stride)).split_last()
        if zero_point is None or merged[2] == 1:
            taps, run, stride = merged
    origin = replace(x, offset=x.offset - sum(axis.before * by for axis, by in spatial))
    operands = Operands()
    im2col = Im2col(
        slot=operands.slot(origin),
        groups=Axes.of([op.groups], [depth * x.strides[-1]]),
        rows=Axes.of((x.shape[0], *positions), (x.strides[0], *(axis.stride * by for axis, by in spatial))),
        taps=taps,
        depth=run,
        stride=stride,
        dtype=x.dtype,
        border=Border(window, x.shape[1:-1], positions) if is_padded else None,
        zero_point=zero_point or 0,
    )
    layout = Unpacked(Axes.of([op.groups], [columns * weights.strides[-1]]), weights.axes(0, -1), weights.strides[-1])
    rows = dims.product(epilogue.result.shape[:-1])
    add_gemm(
        steps,
        operands,
        im2col,
        weights,
        layout,
        epilogue,
        groups=op.groups,
        groups_are_columns=True,
        rows=rows,
        columns=columns,
    )
