"""Lowers matrix products, and convolutions that are made into them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dunnock.backends.cpu.codegen.dot import left_shift
from dunnock.backends.cpu.kernels.panels import Nibbles, Unpacked
from dunnock.backends.cpu.kernels.product import Patches, ProductKernel
from dunnock.backends.cpu.kernels.tile import BYTES_PER_WORD, Tile
from dunnock.backends.cpu.lowering import tuning
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.cpu.target import Dot
from dunnock.backends.lowering.axes import Axes
from dunnock.backends.lowering.ledger import Sink
from dunnock.backends.lowering.views import View
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import INT8, INT32, UINT8, Array
from dunnock.ops.matmul import MatMul
from dunnock.ops.nibbles import NibbleMatMul


def plain_packer(weights: Array, groups: int, tile: Tile) -> tuple[tuple[int, ...], Callable[[Array], None]]:
    """`weights` is [*depth, groups * columns]."""
    columns = weights.shape[-1] // groups
    panels = math.ceil(columns / tile.columns)

    def fill(packed: Array) -> None:
        for group in range(groups):
            own = weights[..., group * columns : (group + 1) * columns]
            for panel in range(panels):
                part = own[..., panel * tile.columns : (panel + 1) * tile.columns]
                packed[group, panel, ..., : part.shape[-1]] = part

    return (groups, panels, *weights.shape[:-1], tile.columns), fill


def _byte_packer(
    weights: Array, groups: int, tile: Tile, left: Patches, dot: Dot
) -> tuple[tuple[int, ...], Callable[[Array], None]]:
    taps, run, words, zero_point = left.taps.size, left.depth, left.steps, left.zero_point
    assert isinstance(taps, int) and isinstance(run, int) and isinstance(words, int) and zero_point is not None
    plain_shape, fill_plain = plain_packer(weights, groups, tile)
    panels = plain_shape[:2]

    def fill(packed: Array) -> None:
        plain = np.zeros(plain_shape, INT8)
        fill_plain(plain)
        padded = np.zeros((*panels, taps, words * BYTES_PER_WORD, tile.columns), INT8)
        padded[..., :run, :] = plain.reshape(*panels, taps, run, tile.columns)
        by_word = padded.reshape(*panels, taps * words, BYTES_PER_WORD, tile.columns).swapaxes(-1, -2)
        packed.view(INT32)[:, :, 0] = padded.sum((2, 3), INT32) * (left_shift(dot) - zero_point)
        packed.view(INT8).reshape(*panels, 1 + taps * words, tile.columns, BYTES_PER_WORD)[:, :, 1:] = by_word

    return (*panels, 1 + taps * words, tile.columns), fill


def as_panels(steps: Steps, weights: View, columns: int) -> View:
    """A copy, made at run time, of [*depth, panels * columns] as [panel, *depth, column]."""
    *depth, count = weights.shape
    split = weights.narrow(len(depth), 0, columns)
    shape, strides = (count // columns, *split.shape), (columns * weights.strides[-1], *split.strides)
    return steps.dense(replace(split, shape=shape, strides=strides))


def _repays_laying_out(left: Patches, right: View, tile: Tile, rows: int, columns: int) -> bool:
    """Weights that arrive at run time are otherwise packed again for each block of rows."""
    is_whole = left.zero_point is None and dims.is_static(right.shape) and columns % tile.columns == 0
    return is_whole and right.shape[-1] == columns and bool(left.taps.extents or left.rows.extents[1:] or rows > 1024)


def add_product(
    steps: Steps,
    operands: Operands,
    left: Patches,
    right: View,
    layout: Unpacked,
    sink: Sink,
    *,
    groups: Dim,
    groups_are_columns: bool,
    rows: Dim,
    columns: Dim,
    nibbles: Nibbles | None = None,
) -> None:
    """`layout` describes `right` as it lies. It is used unless `right` is a constant that can be packed ahead."""
    data = steps.data_of(right) if (groups_are_columns or groups == 1) and nibbles is None else None
    depth = left.taps.size * left.steps
    sizes = tuning.typical(rows), tuning.typical(columns), tuning.typical(depth)
    tile = tuning.choose_tile(steps.unit, *sizes, is_integer=left.zero_point is not None)
    row_depth = max(tuning.typical(left.steps), sizes[2] // 3)  # Neighbouring patches overlap.
    blocking = tuning.choose_blocking(steps.unit, steps.threads, tile, *sizes, row_depth, data is not None)
    is_laid_out = data is None and nibbles is None and groups == 1 and _repays_laying_out(left, right, tile, *sizes[:2])
    if is_laid_out:
        blocking = tuning.choose_blocking(steps.unit, steps.threads, tile, *sizes, row_depth, True)
        right = as_panels(steps, right, tile.columns)
    elif data is not None:
        assert isinstance(groups, int)
        if left.zero_point is None:
            right = steps.packed(right, (groups, tile.columns), *plain_packer(data, groups, tile))
        else:
            key = groups, tile.columns, left.depth, left.zero_point
            right = steps.packed(right, key, *_byte_packer(data, groups, tile, left, steps.unit.dot))
    kernel = ProductKernel(
        tile=tile,
        groups=groups,
        groups_are_columns=groups_are_columns,
        rows=rows,
        columns=columns,
        block_tiles=blocking.tiles,
        left=left,
        right_slot=operands.slot(right),
        unpacked=layout if data is None and not is_laid_out else None,
        looks_ahead=blocking.looks_ahead,
        output=operands.output(sink, len(sink.result.shape) - 1),
        nibbles=nibbles,
    )
    steps.add(kernel, operands)


def lower_matmul(steps: Steps, op: MatMul, a: View, b: View, sink: Sink) -> None:
    zero_point = op.zero_point if a.dtype == UINT8 else None
    if zero_point is not None:
        a = steps.with_adjacent_columns(a)
    *batch, rows, columns = sink.result.shape
    depth = b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    a = replace(a, shape=(*a.shape[:-1], depth))
    # Batch axes over which `b` stays the same are only more rows.
    shared = len(batch) if b.axes(0, -2).size == 1 else 0
    split = len(batch) - shared
    a, batched = a.broadcast((*batch, rows, depth)), b.broadcast((*batch, *b.shape[-2:]))
    operands = Operands()
    add_product(
        steps,
        operands,
        Patches(operands.slot(a), a.axes(0, split), a.axes(split, -1), Axes(), depth, a.strides[-1], None, zero_point),
        b,
        Unpacked(batched.axes(0, split), b.axes(-2, -1), b.axes(-1).split_last()[2]),
        sink,
        groups=dims.product(batch[:split]),
        groups_are_columns=False,
        rows=dims.product([*batch[split:], rows]),
        columns=columns,
    )


def lower_nibble_matmul(steps: Steps, op: NibbleMatMul, inputs: list[View], sink: Sink) -> None:
    (a, packed, scales, zero_points), operands = inputs, Operands()
    add_product(
        steps,
        operands,
        Patches(operands.slot(a), Axes(), a.axes(0, -1), Axes(), a.shape[-1], a.strides[-1]),
        packed,
        Unpacked(Axes(), packed.axes(0, 1), packed.strides[1]),
        sink,
        groups=1,
        groups_are_columns=False,
        rows=dims.product(a.shape[:-1]),
        columns=packed.shape[1],
        nibbles=Nibbles(op.block, operands.access(scales, 1), operands.access(zero_points.broadcast(scales.shape), 1)),
    )
