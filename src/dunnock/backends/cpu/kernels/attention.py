"""Attention, a block of queries at a time."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import scratch
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.cpu.kernels.parts import Part, spare_bytes
from dunnock.backends.lowering.axes import unflatten
from dunnock.backends.protocol import ALIGNMENT
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.types import UINT8


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """A product, a softmax and a product. A task is `block` queries of the heads that share one key head.

    Their scores never leave the cache. The last block starts early enough to be whole, and gives the rows that it
    repeats the same bytes again.
    """

    parts: tuple[Part, ...]
    batch: Shape
    rows: Dim
    blocks: Dim
    block: Dim
    score_bytes: Dim

    @property
    def tasks(self) -> Dim:
        return dims.product(self.batch) * self.blocks

    @property
    def work(self) -> Dim:
        return self.tasks * sum(part.kernel.work for part in self.parts)

    @property
    def scratch_bytes(self) -> Dim:
        return dims.round_up(self.score_bytes, ALIGNMENT) + spare_bytes(*self.parts)

    def emit(self, k: Builder) -> None:
        scores = scratch(k, UINT8)
        for task in k.tasks(self.tasks):
            *head, number = map(k.hold, unflatten(task, (*self.batch, self.blocks)))
            piece = (*head, k.hold(dims.minimum(number * self.block, self.rows - self.block)))
            for part in self.parts:
                part.emit(k, piece, [scores], scores + dims.round_up(self.score_bytes, ALIGNMENT))
