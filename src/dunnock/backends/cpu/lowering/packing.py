"""Lays constant weights out as the panels that the GEMM micro-kernel reads."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from dunnock.backends.cpu.codegen.dot import excess
from dunnock.backends.cpu.gemm.kernel import Im2col
from dunnock.backends.cpu.gemm.micro_kernel import BYTES_PER_WORD, Tile
from dunnock.backends.cpu.target import Dot
from dunnock.ir.types import FLOAT32, INT8, INT32, Array, dtype_named

Packer: TypeAlias = tuple[tuple[int, ...], Callable[[Array], None]]
"""A shape in 32-bit words, and what fills it."""


def drop_subnormals(weights: Array) -> None:
    """Intel's cores take a hundred cycles over each. Beside any ordinary weight they are far below the rounding."""
    # Without the sign, and with zero wrapped round to the top, the subnormals are the least of all bit patterns.
    order = weights.view(np.uint32) * np.uint32(2)
    order -= 1
    if order.min(initial=1 << 24) < (1 << 24) - 1 and (sizes := np.abs(weights)).max() > 2.0**-60:
        weights[sizes < np.finfo(FLOAT32).smallest_normal] = 0


def plain_packer(weights: Array, groups: int, tile: Tile) -> Packer:
    """`weights` is [*depth, groups * columns]."""
    columns = weights.shape[-1] // groups
    panels = math.ceil(columns / tile.columns)

    def fill(packed: Array) -> None:
        for group in range(groups):
            own = weights[..., group * columns : (group + 1) * columns]
            for panel in range(panels):
                part = own[..., panel * tile.columns : (panel + 1) * tile.columns]
                packed[group, panel, ..., : part.shape[-1]] = part
                if packed.dtype == FLOAT32 and weights.ndim > 1:
                    drop_subnormals(packed[group, panel])

    return (groups, panels, *weights.shape[:-1], tile.columns), fill


def byte_packer(weights: Array, groups: int, tile: Tile, left: Im2col, dot: Dot) -> Packer:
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
        packed.view(INT32)[:, :, 0] = -excess(dot, padded, zero_point, (2, 3))
        packed.view(INT8).reshape(*panels, 1 + taps * words, tile.columns, BYTES_PER_WORD)[:, :, 1:] = by_word

    return (*panels, 1 + taps * words, tile.columns), fill


def bfloat_packer(weights: Array, tile: Tile) -> Packer:
    """A word holds one column's weights for two neighbouring depths."""
    shape, fill_plain = plain_packer(weights, 1, tile)
    pairs = math.prod(weights.shape[:-1]) // 2

    def fill(packed: Array) -> None:
        fill_plain(plain := np.zeros(shape, FLOAT32))
        halves = plain.astype(dtype_named("bfloat16")).reshape(-1, pairs, 2, tile.columns).swapaxes(-1, -2)
        packed.view(halves.dtype).reshape(halves.shape)[...] = halves

    return (shape[1], pairs, tile.columns), fill


def _column_scales(weights: Array) -> Array | None:
    """Those by which int8 levels give exactly these [depth, column] weights, as a dynamic-range file's do."""
    sizes = np.abs(weights)
    nominal = sizes.max(0) / np.float32(127)
    least = np.full_like(nominal, sizes[sizes > 0].min(initial=1))
    scales = np.zeros_like(nominal)
    for guess in (least, nominal, np.nextafter(nominal, 0), np.nextafter(nominal, np.inf)):
        levels = np.rint(weights / guess)
        scales = np.where(((levels * guess == weights) & (np.abs(levels) <= 127)).all(0), guess, scales)
    return scales if scales.all() else None


def byte_weight_packer(weights: Array, tile: Tile) -> Packer | None:
    """For floats that are scaled bytes. A panel is a row of scales, and then [depth][column] in int8."""
    with np.errstate(all="ignore"):
        # Ordinary weights show it in their first column, which saves reading the rest.
        if np.unique(weights[:, 0]).size > 255 or (scales := _column_scales(weights)) is None:
            return None
    (_, panels, depth, columns), fill_levels = plain_packer(np.rint(weights / scales).astype(INT8), 1, tile)

    def fill(packed: Array) -> None:
        plain_packer(scales, 1, tile)[1](packed[None, :, :columns])
        fill_levels(levels := np.zeros((1, panels, depth, columns), INT8))
        packed.view(INT32)[:, columns:] = levels.reshape(panels, -1).view(INT32)

    return (panels, columns + depth * columns // BYTES_PER_WORD), fill
