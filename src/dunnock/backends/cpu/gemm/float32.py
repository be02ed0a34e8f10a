"""The float32 micro-kernel. A row of its panel is one weight for each column."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.functions import cast
from dunnock.backends.cpu.codegen.memory import Pointer
from dunnock.backends.cpu.codegen.vectors import literal, transposed
from dunnock.backends.cpu.gemm.micro_kernel import Columns, MicroKernel, Panel, Tile
from dunnock.backends.cpu.target import VectorUnit
from dunnock.ir import dims
from dunnock.ir.types import FLOAT32, Array


def drop_subnormals(weights: Array) -> None:
    """Intel's cores take a hundred cycles over each. Beside any ordinary weight they are far below the rounding."""
    # Without the sign, and with zero wrapped round to the top, the subnormals are the least of all bit patterns.
    order = weights.view(np.uint32) * np.uint32(2)
    order -= 1
    if order.min(initial=1 << 24) < (1 << 24) - 1 and (sizes := np.abs(weights)).max() > 2.0**-60:
        weights[sizes < np.finfo(FLOAT32).smallest_normal] = 0


@dataclass(frozen=True)
class Float32(MicroKernel):
    has_bias: bool = False

    @property
    def header_bytes(self) -> int:
        return self.step_bytes if self.has_bias else 0

    def with_bias(self, unit: VectorUnit) -> Self | None:
        return replace(self, has_bias=True) if unit.multiplies_by_lane else None

    def _fill(self, header: Array, body: Array, weights: Array) -> None:
        body.view(FLOAT32).reshape(weights.shape)[...] = weights
        drop_subnormals(body.view(FLOAT32))

    def pack(self, k: Builder, panel: Panel, columns: Columns, destination: Pointer) -> None:
        tile, layout = panel.tile, columns.layout
        if layout.stride != 1 and layout.depths.strides == (1,):
            _pack_transposed(k, tile, columns, destination)
            return
        for depth in k.loop(layout.depths.size):
            start, row = columns.source + layout.depths.offset(depth), destination + depth * tile.columns
            for vector in range(tile.vectors if columns.width != tile.columns else 0):
                (row + vector * k.lanes).store(literal(k, 0, FLOAT32))
            for column, count in k.vectors(columns.width):
                (row + column).store(cast((start + column * layout.stride).load(count, layout.stride), FLOAT32))


def _pack_transposed(k: Builder, tile: Tile, columns: Columns, destination: Pointer) -> None:
    """The depths are adjacent. Columns beyond the width repeat the last, and nothing reads their sums."""
    width, layout = columns.width, columns.layout
    for vector in k.loop(tile.vectors):
        first = vector * k.lanes
        places = [
            first + lane if width == tile.columns else dims.minimum(first + lane, width - 1) for lane in range(k.lanes)
        ]
        starts = [columns.source + place * layout.stride for place in places]
        for depth, count in k.vectors(layout.depths.size):
            for row, value in enumerate(transposed([cast((start + depth).load(count), FLOAT32) for start in starts])):
                for _ in k.when(dims.at_least(count - 1, row)):
                    (destination + ((depth + row) * tile.columns + first)).store(value)
