"""Lowers products with block-wise weights."""

from __future__ import annotations

import numpy as np

from dunnock.backends.cpu.gemm.accumulators import WORD_BYTES
from dunnock.backends.cpu.gemm.blocks import RECORD_EXTRA, RUN, Blockwise, QuantizedBlockwise
from dunnock.backends.cpu.gemm.expanding import Expanding, TransposedExpanding
from dunnock.backends.cpu.gemm.int8 import SIGN_SHIFT
from dunnock.backends.cpu.gemm.kernel import Im2col
from dunnock.backends.cpu.gemm.micro_kernel import Panel, Tile, Unpacked
from dunnock.backends.cpu.kernels.block_quantize import BlockQuantizeKernel
from dunnock.backends.cpu.lowering.gemm import add_gemm
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.cpu.target import Dot
from dunnock.backends.lowering.axes import Axes
from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.views import View
from dunnock.ir import dims
from dunnock.ir.types import FLOAT16, FLOAT32, UINT8, Array, TensorType
from dunnock.ir.values import Value
from dunnock.ops.composites.block_matmul import BlockMatMul, TransposedBlockMatMul


def block_matmul_refusal(op: BlockMatMul, node: Value) -> str | None:
    if node.dtype != FLOAT32 or not node.inputs[1].type.size or not dims.is_static(node.inputs[1].shape):
        return "its block-wise product is for float32, by weights of a fixed size"
    return None if op.block == RUN // 2 or not op.block % RUN else f"it has no kernel for blocks of {op.block}"


def _fits_float16(numbers: Array | None) -> bool:
    with np.errstate(over="ignore"):
        return numbers is None or bool((numbers.astype(FLOAT16) == numbers).all())


def _padded(steps: Steps, a: View, depth: int) -> View:
    if a.shape[-1] == depth:
        return steps.with_adjacent_columns(a)
    padded = steps.allocate(a.type.with_shape((*a.shape[:-1], depth)))
    steps.pad(a, steps.constant(np.zeros((), FLOAT32)), [0] * len(a.shape), padded)
    return padded


def _quantized(steps: Steps, a: View, blocks: int, block: int, sum_factor: int) -> View:
    rows, operands, size = dims.product(a.shape[:-1]), Operands(in_lockstep=[0]), block + RECORD_EXTRA
    records = steps.allocate(TensorType(UINT8, (rows, blocks * size)))
    result, source = operands.access(records, 1), operands.access(a, len(a.shape) - 1)
    steps.add(BlockQuantizeKernel(source, result, rows, blocks, block, size, sum_factor), operands)
    return records


def lower_expanding(
    steps: Steps, op: BlockMatMul | TransposedBlockMatMul, inputs: list[View], epilogue: Epilogue
) -> None:
    a, packed, scales, shifts = inputs
    product, kind = (op, Expanding) if isinstance(op, BlockMatMul) else (op.product, TransposedExpanding)
    is_aligned = isinstance(packed.offset, int) and not packed.offset % WORD_BYTES
    packed, operands = packed if packed.is_dense and is_aligned else steps.duplicate(packed), Operands()
    parts = (operands.access(view, 1) for view in (packed, scales, shifts.broadcast(scales.shape)))
    micro = kind(product.block, product.bits, product.adds_shifts, *parts)
    add_gemm(
        steps,
        operands,
        Im2col(operands.slot(a), Axes(), a.axes(0, -1), Axes(), a.shape[-1], a.strides[-1], a.dtype),
        packed,
        Unpacked(Axes(), Axes(), 0),
        epilogue,
        groups=1,
        groups_are_columns=False,
        rows=dims.product(a.shape[:-1]),
        columns=epilogue.result.shape[-1],
        micro=micro,
    )


def lower_block_matmul(steps: Steps, op: BlockMatMul, inputs: list[View], epilogue: Epilogue) -> None:
    if any(steps.data_of(view) is None for view in inputs[1:]):
        lower_expanding(steps, op, inputs, epilogue)
        return
    packed, scales, shifts = (np.asarray(steps.data_of(view)) for view in inputs[1:])
    (columns, blocks), depth = scales.shape, scales.shape[1] * op.block
    takes_unsigned = op.may_quantize and steps.unit.dot in (Dot.VNNI, Dot.PAIRS, Dot.PORTABLE)
    is_signed = op.bits == 8 and not takes_unsigned and bool(packed.max() >= SIGN_SHIFT)
    lowered = SIGN_SHIFT * is_signed
    if not op.adds_shifts and (shifts == shifts.flat[0]).all() and float(shifts.flat[0]).is_integer():
        zero_point, offsets = int(shifts.flat[0]) - lowered, None
    else:
        zero_point = None
        offsets = shifts + lowered * scales if op.adds_shifts else (lowered - shifts.astype(FLOAT32)) * scales
    scale_dtype = FLOAT16 if _fits_float16(scales) and _fits_float16(offsets) else FLOAT32
    micro = (QuantizedBlockwise if op.may_quantize else Blockwise)(
        op.block, op.bits, zero_point, scale_dtype, is_signed
    )
    a, operands = _padded(steps, inputs[0], depth), Operands()
    if op.may_quantize:
        a = _quantized(steps, a, blocks, op.block, 1 if zero_point is None else -zero_point)

    def panels(tile: Tile) -> View:
        packer = micro.block_packer(packed, scales, offsets, Panel(tile, 1, depth))
        return steps.packed(inputs[1], (micro, tile.columns, *inputs[2:]), *packer)

    add_gemm(
        steps,
        operands,
        Im2col(operands.slot(a), Axes(), a.axes(0, -1), Axes(), depth, 1, a.dtype),
        inputs[1],
        Unpacked(Axes(), Axes(), 0),
        epilogue,
        groups=1,
        groups_are_columns=False,
        rows=dims.product(a.shape[:-1]),
        columns=columns,
        micro=micro,
        panels=panels,
    )
