"""Lowers the gradients of convolution and pooling."""

from __future__ import annotations

import math

from dunnock.backends.cpu.gemm.micro_kernel import Tile
from dunnock.backends.cpu.kernels.backward import Image, PoolChoiceKernel, UnpoolKernel, WeightGradientKernel
from dunnock.backends.cpu.lowering import tuning
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.views import View
from dunnock.ops.primitives.backward import ConvWeightGradient, PoolChoice, Unpool
from dunnock.ops.window import Window, tap_count

_MOST_DEPTHWISE_VECTORS = 4


def _image(operands: Operands, view: View, window: Window) -> Image:
    return Image(operands.slot(view), view.shape[:-1], view.strides, window)


def lower_weight_gradient(steps: Steps, op: ConvWeightGradient, x: View, gradient: View, epilogue: Epilogue) -> None:
    """A depthwise layer is lowered as one group whose columns are its channels, or each vector would use one lane."""
    *_, channels, all_filters = epilogue.result.shape
    assert isinstance(channels, int) and isinstance(all_filters, int)
    is_depthwise = channels == 1 and all_filters == op.groups > 1
    unit = steps.unit
    groups, filters = (1, all_filters) if is_depthwise else (op.groups, all_filters // op.groups)
    if is_depthwise:
        x = steps.with_adjacent_columns(x)
        tile = Tile(1, min(math.ceil(filters / unit.lanes), _MOST_DEPTHWISE_VECTORS), unit.lanes)
    else:
        tile = tuning.choose_whole_tile(unit, channels, filters)
    tiles = math.ceil(channels / tile.rows) * tap_count(op.window)
    last = len(x.shape) - 1
    operands = Operands()
    kernel = WeightGradientKernel(
        image=_image(operands, x, op.window),
        gradient=operands.access(steps.with_adjacent_columns(gradient), last),
        tile=tile,
        block=tuning.choose_gradient_block(
            unit, steps.threads, tile, tiles, groups * math.ceil(filters / tile.columns)
        ),
        groups=groups,
        channels=channels,
        filters=filters,
        is_depthwise=is_depthwise,
        output=operands.output(epilogue, last),
    )
    steps.add(kernel, operands)


def lower_pool_choice(steps: Steps, op: PoolChoice, x: View, result: View) -> None:
    operands = Operands()
    image = _image(operands, steps.with_adjacent_columns(x), op.window)
    steps.add(PoolChoiceKernel(image, x.shape[-1], operands.output(Epilogue(result), len(x.shape) - 1)), operands)


def lower_unpool(steps: Steps, op: Unpool, inputs: list[View], result: View) -> None:
    dense, operands = result if result.is_dense else steps.allocate(result.type), Operands(in_lockstep=[0])
    image = _image(operands, dense, op.window)
    gradient, *choices = (operands.access(steps.with_adjacent_columns(view), len(view.shape) - 1) for view in inputs)
    steps.add(UnpoolKernel(image, result.shape[-1], gradient, choices[0] if choices else None), operands)
    steps.copy(dense, result)
