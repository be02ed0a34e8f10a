"""The micro-kernel for 4-bit weights. They stay packed, and each panel is expanded to float32 when it is needed."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.backends.cpu.codegen import functions
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer
from dunnock.backends.cpu.gemm.micro_kernel import Columns, MicroKernel, Panel
from dunnock.backends.cpu.kernels.base import Access
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, INT32, UINT8


@dataclass(frozen=True)
class Int4(MicroKernel):
    """The right operand's rows are pairs of depths. Those of `scales` and `zero_points` are blocks."""

    right = UINT8

    block: int
    scales: Access
    zero_points: Access

    def steps(self, depth: Dim) -> Dim:
        return dims.round_up(depth, self.block)

    def pack(self, k: Builder, panel: Panel, columns: Columns, destination: Pointer) -> None:
        pairs, layout = self.block // 2, columns.layout
        for block in k.loop(self.steps(panel.depth) // self.block):
            for column, count in k.vectors(columns.width):
                starts = (
                    (part.row(k, block) + (columns.first + column) * part.stride, part.stride)
                    for part in (self.scales, self.zero_points)
                )
                scale, zero = (functions.cast(start.load(count, stride), FLOAT32) for start, stride in starts)
                for pair in k.loop((block + 1) * pairs, block * pairs):
                    start = columns.source + (layout.depths.offset(pair) + column * layout.stride)
                    both = start.load(count, layout.stride).convert("zext", INT32)
                    for half, levels in enumerate((both.apply("and", 15), both.apply("shift_right", 4))):
                        weights = (levels.convert("sitofp", FLOAT32) - zero) * scale
                        (destination + ((2 * pair + half) * panel.tile.columns + column)).store(weights)
