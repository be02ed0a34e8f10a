"""Lowers matrix products and convolutions to the GEMM kernel."""

from __future__ import annotations

from dataclasses import replace

from dunnock.backends.cpu.codegen.dot import best_for
from dunnock.backends.cpu.gemm.kernel import GemmKernel, Im2col
from dunnock.backends.cpu.gemm.micro_kernel import Tile
from dunnock.backends.cpu.gemm.packing import Int4Weights, Unpacked
from dunnock.backends.cpu.lowering import tuning
from dunnock.backends.cpu.lowering.packing import bfloat_packer, byte_packer, byte_weight_packer, plain_packer
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.cpu.target import VectorUnit
from dunnock.backends.lowering.axes import Axes
from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.views import View
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, UINT8, is_half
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
    is_whole = left.zero_point is None and dims.is_static(right.shape) and columns % tile.columns == 0
    return is_whole and right.shape[-1] == columns and bool(left.taps.extents or left.rows.extents[1:] or rows > 1024)


def _repays_lines(unit: VectorUnit, left: Im2col, columns: int, depth: int) -> bool:
    lines, width, _ = left.rows.split_last()
    if left.border is not None or not lines.extents:
        return False
    count, length = tuning.typical(lines.size), tuning.typical(width)
    return tuning.repays_lines(unit, count, length, columns, depth, left.zero_point is not None)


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
    int4: Int4Weights | None = None,
) -> None:
    """`layout` describes `right` as it lies. It is used unless `right` is a constant that can be packed ahead."""
    unit = steps.unit
    is_integer = left.zero_point is not None
    data = steps.data_of(right) if (groups_are_columns or groups == 1) and int4 is None else None
    if is_integer and data is not None:
        unit = replace(unit, dot=best_for(unit.dot, data, has_few_rows=tuning.is_often_few(rows)))
    row_count, column_count, depth = map(tuning.typical, (rows, columns, left.taps.size * left.steps))
    row_depth = max(tuning.typical(left.steps), depth // 3)  # Neighbouring patches overlap.
    by_lines = data is not None and groups == 1 and _repays_lines(unit, left, column_count, depth)
    if by_lines:
        lines, rows, stride = left.rows.split_last()
        left = replace(left, groups=lines, rows=Axes.of([rows], [stride]))
        row_count = tuning.typical(rows)
    passes = 1
    if data is not None and left.dtype == FLOAT32 and isinstance(left.depth, int) and isinstance(left.taps.size, int):
        passes = tuning.choose_passes(
            unit, row_count, column_count, depth, left.taps.size if left.taps.extents else depth
        )
        if passes > 1 and not left.taps.extents:
            left = replace(left, taps=Axes((passes,), (depth // passes * left.stride,)), depth=depth // passes)
    tile = tuning.choose_tile(unit, row_count, column_count, depth // passes, is_integer)
    is_laid_out = (
        data is None
        and int4 is None
        and groups == 1
        and not steps.is_capturing
        and _repays_laying_out(left, right, tile, row_count, column_count)
    )
    blocking = tuning.choose_blocking(
        unit,
        1 if by_lines else steps.threads,
        tile,
        row_count,
        column_count,
        depth,
        row_depth,
        data is not None or is_laid_out,
    )
    narrow = None
    is_plain = left.dtype == FLOAT32 and not left.taps.extents and groups == 1
    if data is not None and is_plain and row_count <= _MOST_BYTE_WEIGHT_ROWS and data.nbytes > tuning.FIRST_CACHE_BYTES:
        narrow = byte_weight_packer(data.reshape(depth, column_count), tile)
    if is_laid_out:
        right = as_panels(steps, right, tile.columns)
    elif narrow is not None:
        right = steps.packed(right, ("bytes", tile.columns), *narrow)
    elif data is not None:
        assert isinstance(groups, int)
        if is_integer:
            key = groups, tile.columns, left.depth, left.zero_point, unit.dot
            right = steps.packed(right, key, *byte_packer(data, groups, tile, left, unit.dot))
        elif left.is_bfloat:
            right = steps.packed(right, ("bfloat16", tile.columns), *bfloat_packer(data, tile))
        else:
            right = steps.packed(right, (groups, tile.columns), *plain_packer(data, groups, tile))
    kernel = GemmKernel(
        tile=tile,
        groups=left.groups.size if by_lines else groups,
        groups_are_columns=groups_are_columns and not by_lines,
        rows=rows,
        columns=columns,
        block_tiles=blocking.tiles,
        left=left,
        right_slot=operands.slot(right),
        unpacked=layout if data is None and not is_laid_out else None,
        prefetches=blocking.prefetches,
        output=operands.output(epilogue, len(epilogue.result.shape) - 1),
        int4=int4,
        shares_weights=by_lines,
        passes=passes,
        has_byte_weights=narrow is not None,
        dot=unit.dot if is_integer else None,
    )
    steps.add(kernel, operands)


def lower_matmul(steps: Steps, op: MatMul, a: View, b: View, epilogue: Epilogue) -> None:
    zero_point = op.zero_point if a.dtype == UINT8 else None
    if zero_point is not None or is_half(a.dtype):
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
            None,
            zero_point,
            is_half(a.dtype),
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
        Im2col(operands.slot(a), Axes(), a.axes(0, -1), Axes(), a.shape[-1], a.strides[-1]),
        packed,
        Unpacked(Axes(), packed.axes(0, 1), packed.strides[1]),
        epilogue,
        groups=1,
        groups_are_columns=False,
        rows=dims.product(a.shape[:-1]),
        columns=packed.shape[1],
        int4=Int4Weights(op.block, operands.access(scales, 1), operands.access(zero_points.broadcast(scales.shape), 1)),
    )
