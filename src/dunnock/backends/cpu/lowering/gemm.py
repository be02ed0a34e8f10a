"""Lowers matrix products and convolutions to the GEMM kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from dunnock.backends.cpu.gemm.bfloat16 import BFloat16
from dunnock.backends.cpu.gemm.choice import int8_micro_kernel
from dunnock.backends.cpu.gemm.float16 import LONGEST_HALF_SUM, Float16
from dunnock.backends.cpu.gemm.float32 import Float32
from dunnock.backends.cpu.gemm.int4 import Int4
from dunnock.backends.cpu.gemm.int8_weights import Int8Weights, column_scales
from dunnock.backends.cpu.gemm.kernel import GemmKernel, Im2col
from dunnock.backends.cpu.gemm.micro_kernel import MicroKernel, Panel, Tile, Unpacked
from dunnock.backends.cpu.lowering import tuning
from dunnock.backends.cpu.lowering.bias import split_bias
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.cpu.target import VectorUnit
from dunnock.backends.lowering.axes import Axes
from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.views import View
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT16, FLOAT32, UINT8, Array, DType
from dunnock.ops.composites.int4 import Int4MatMul
from dunnock.ops.primitives.matmul import MatMul

_MOST_BYTE_WEIGHT_ROWS = 2
"""With so few rows a GEMM waits for its weights, so that widening each one costs less than reading it wide."""


def as_panels(steps: Steps, weights: View, columns: int) -> View:
    """A copy, made at run time, of [*depth, panels * columns] as [panel, *depth, column]."""
    *depth, count = weights.shape
    split = weights.narrow(len(depth), 0, columns)
    shape, strides = (count // columns, *split.shape), (columns * weights.strides[-1], *split.strides)
    return steps.dense(replace(split, shape=shape, strides=strides))


def _repays_laying_out(left: Im2col, right: View, tile: Tile, rows: int, columns: int) -> bool:
    """Weights that arrive at run time are otherwise packed again for each block of rows."""
    is_whole = left.dtype == right.dtype == FLOAT32 and dims.is_static(right.shape) and columns % tile.columns == 0
    return is_whole and right.shape[-1] == columns and bool(left.taps.extents or left.rows.extents[1:] or rows > 1024)


def _repays_lines(unit: VectorUnit, micro: MicroKernel, left: Im2col, columns: int, depth: int) -> bool:
    lines, width, _ = left.rows.split_last()
    if left.border is not None or not lines.extents:
        return False
    count, length = tuning.typical(lines.size), tuning.typical(width)
    return tuning.repays_lines(unit, micro, count, length, columns, depth)


def float_micro_kernel(dtype: DType, terms: Dim) -> MicroKernel:
    """For a left operand of `dtype`, and sums of so many terms."""
    if dtype == FLOAT16:
        return Float16(is_long=tuning.typical(terms) > LONGEST_HALF_SUM)
    return Float32() if dtype == FLOAT32 else BFloat16()


def _micro_kernel(unit: VectorUnit, left: Im2col, weights: Array | None, rows: Dim) -> MicroKernel:
    if left.dtype == UINT8:
        return int8_micro_kernel(unit.dot, left.zero_point, weights, has_few_rows=tuning.is_often_few(rows))
    return float_micro_kernel(left.dtype, left.taps.size * left.depth)


def _in_passes(unit: VectorUnit, left: Im2col, rows: int, columns: int) -> tuple[Im2col, int]:
    """A pass takes a share of the taps, so a depth without any is cut into some."""
    taps, depth = left.taps.size, left.depth
    if left.dtype != FLOAT32 or not isinstance(depth, int) or not isinstance(taps, int):
        return left, 1
    passes = tuning.choose_passes(unit, rows, columns, max(taps * depth, 1), taps if left.taps.extents else depth)
    if passes > 1 and not left.taps.extents:
        left = replace(left, taps=Axes((passes,), (depth // passes * left.stride,)), depth=depth // passes)
    return left, passes


def as_scaled_bytes(steps: Steps, source: View, weights: Array, key: object, tile: Tile) -> View | None:
    """The panels of `Int8Weights`, if they can hold this float32 matrix and are the quicker to read."""
    unit = steps.unit
    # Widening takes NEON longer than multiplying, so there it pays only where even the shared cache is too small.
    room = 2 * unit.cache_bytes if unit.is_neon else unit.first_cache_bytes
    if weights.nbytes <= room or (scales := column_scales(weights)) is None:
        return None
    micro, panel = Int8Weights(), Panel(tile, 1, len(weights))
    return steps.packed(source, (micro, key, tile.columns), *micro.scaled_packer(weights, scales, panel))


def _with_constant_panels(
    steps: Steps, micro: MicroKernel, right: View, panel: Panel, groups: int, epilogue: Epilogue, takes_bias: bool
) -> tuple[MicroKernel, View, Epilogue]:
    data, bias = steps.data_of(right), None
    assert data is not None
    if takes_bias and (biased := micro.with_bias(steps.unit)) and (split := split_bias(steps, epilogue)):
        micro, (bias, epilogue) = biased, split
    key = micro, groups, panel.tile.columns, panel.depth, None if bias is None else bias.tobytes()
    return micro, steps.packed(right, key, *micro.packer(data, panel, groups, bias)), epilogue


def add_gemm(
    steps: Steps,
    operands: Operands,
    left: Im2col,
    right: View,
    layout: Unpacked,
    epilogue: Epilogue,
    *,
    groups: Dim,
    groups_are_columns: bool,
    rows: Dim,
    columns: Dim,
    micro: MicroKernel | None = None,
    panels: Callable[[Tile], View] | None = None,
) -> None:
    """`layout` describes `right` as it lies. It is used unless `right` is a constant that can be packed ahead.

    A format that the operands' types do not tell brings its own `micro`, and may bring what packs its `panels`.
    """
    unit, is_plain = steps.unit, micro is None
    data = steps.data_of(right) if (groups_are_columns or groups == 1) and is_plain else None
    micro = micro or _micro_kernel(unit, left, data, rows)
    row_count, column_count, depth = map(tuning.typical, (rows, columns, left.taps.size * micro.steps(left.depth)))
    row_depth = max(tuning.typical(micro.steps(left.depth)), depth // 3)  # Neighbouring patches overlap.
    by_lines = data is not None and groups == 1 and _repays_lines(unit, micro, left, column_count, depth)
    if by_lines:
        lines, rows, stride = left.rows.split_last()
        left = replace(left, groups=lines, rows=Axes.of([rows], [stride]))
        row_count = tuning.typical(rows)
    left, passes = (left, 1) if data is None else _in_passes(unit, left, row_count, column_count)
    tile = tuning.choose_tile(unit, micro, row_count, column_count, depth // passes)
    may_be_laid_out = data is None and is_plain and groups == 1 and not steps.is_capturing
    is_laid_out = may_be_laid_out and _repays_laying_out(left, right, tile, row_count, column_count)
    is_packed = data is not None or is_laid_out or panels is not None
    sizes = depth * micro.step_bytes, row_depth * micro.step_bytes
    threads = 1 if by_lines else steps.threads
    blocking = tuning.choose_blocking(unit, threads, tile, row_count, column_count, *sizes, is_packed)
    if micro.packs_slowly:
        blocking = tuning.long_blocking(unit, tile, sizes[1])
    is_thin = left.dtype == FLOAT32 and not left.taps.extents and groups == 1 and row_count <= _MOST_BYTE_WEIGHT_ROWS
    if panels is not None:
        right = panels(tile)
    elif is_laid_out:
        right = as_panels(steps, right, tile.columns)
    elif data is not None:
        assert isinstance(groups, int)
        if is_thin and data.size and (narrow := as_scaled_bytes(steps, right, data.reshape(depth, -1), (), tile)):
            micro, right = Int8Weights(), narrow
        else:
            panel = Panel(tile, left.taps.size, left.depth)
            micro, right, epilogue = _with_constant_panels(steps, micro, right, panel, groups, epilogue, passes == 1)
    kernel = GemmKernel(
        micro=micro,
        tile=tile,
        groups=left.groups.size if by_lines else groups,
        groups_are_columns=groups_are_columns and not by_lines,
        rows=rows,
        columns=columns,
        block_tiles=blocking.tiles,
        left=left,
        right_slot=operands.slot(right),
        unpacked=None if is_packed else layout,
        prefetches=blocking.prefetches,
        output=operands.output(epilogue, len(epilogue.result.shape) - 1),
        right_dtype=right.dtype if right.dtype == FLOAT16 else micro.right,
        shares_weights=by_lines,
        passes=passes,
    )
    steps.add(kernel, operands)


def lower_matmul(steps: Steps, op: MatMul, a: View, b: View, epilogue: Epilogue) -> None:
    if a.dtype != FLOAT32:
        a = steps.with_adjacent_columns(a)
    *batch, rows, columns = epilogue.result.shape
    depth = b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    a = replace(a, shape=(*a.shape[:-1], depth))
    # Batch axes over which `b` stays the same are only more rows.
    shared = len(batch) if b.axes(0, -2).size == 1 else 0
    split = len(batch) - shared
    a = a.broadcast((*batch, rows, depth))
    batched = b.broadcast((*batch, *b.shape[-2:]))
    operands = Operands()
    add_gemm(
        steps,
        operands,
        Im2col(
            operands.slot(a),
            a.axes(0, split),
            a.axes(split, -1),
            Axes(),
            depth,
            a.strides[-1],
            a.dtype,
            zero_point=op.zero_point,
        ),
        b,
        Unpacked(batched.axes(0, split), b.axes(-2, -1), b.axes(-1).split_last()[2]),
        epilogue,
        groups=dims.product(batch[:split]),
        groups_are_columns=False,
        rows=dims.product([*batch[split:], rows]),
        columns=columns,
    )


def lower_int4_matmul(steps: Steps, op: Int4MatMul, inputs: list[View], epilogue: Epilogue) -> None:
    (a, packed, scales, zero_points), operands = inputs, Operands()
    add_gemm(
        steps,
        operands,
        Im2col(operands.slot(a), Axes(), a.axes(0, -1), Axes(), a.shape[-1], a.strides[-1], a.dtype),
        packed,
        Unpacked(Axes(), packed.axes(0, 1), packed.strides[1]),
        epilogue,
        groups=1,
        groups_are_columns=False,
        rows=dims.product(a.shape[:-1]),
        columns=packed.shape[1],
        micro=Int4(op.block, operands.access(scales, 1), operands.access(zero_points.broadcast(scales.shape), 1)),
    )
