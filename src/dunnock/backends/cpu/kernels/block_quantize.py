"""Rounds the rows of a block-wise product to int8, with a scale for each block."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.backends.cpu.codegen import functions
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.vectors import Variable, Vec, literal
from dunnock.backends.cpu.kernels.base import Access, Kernel
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, INT8, INT32
from dunnock.ops.composites.quantization import Saturate

_LARGEST = 127
_MAGNITUDE_BITS = 0x7FFFFFFF


def _higher(a: Vec, b: Vec) -> Vec:
    """Of magnitudes as integers, where a NaN stands above every number. So it reaches the result through the scale."""
    return a.intrinsic("smax", b)


@dataclass(frozen=True)
class BlockQuantizeKernel(Kernel):
    """Each block becomes its levels, their scale, and their scaled sum times `sum_factor`."""

    source: Access
    result: Access
    rows: Dim
    blocks: int
    block: int
    record_bytes: int
    sum_factor: int

    @property
    def tasks(self) -> Dim:
        return self.rows

    @property
    def work(self) -> Dim:
        return self.rows * self.blocks * self.block

    def emit(self, k: Builder) -> None:
        for row in k.tasks(self.tasks):
            for block in k.loop(self.blocks):
                source = self.source.row(k, row) + block * self.block
                record = self.result.row(k, row) + block * self.record_bytes
                peak = Variable(literal(k, 0, INT32))
                for start, _ in k.vectors(self.block):
                    bits = (source + start).load().convert("bitcast", INT32).apply("and", _MAGNITUDE_BITS)
                    peak.value = _higher(peak.value, bits)
                scale = peak.value.across(_higher).convert("bitcast", FLOAT32) / _LARGEST
                inverse = (scale > 0).choose(scale.like(1) / scale, scale.like(0))
                total = Variable(literal(k, 0, INT32))
                for start, _ in k.vectors(self.block):
                    levels = functions.render(Saturate(INT8, 0, -_LARGEST, _LARGEST), (source + start).load() * inverse)
                    (record.of(INT8) + start).store(levels)
                    total.value = total.value + levels.convert("sext", INT32)
                excess = (total.value.across(Vec.__add__) * self.sum_factor).convert("sitofp", FLOAT32) * scale
                for place, number in enumerate((scale, excess)):
                    ((record + self.block).of(FLOAT32) + place).store(number, 1)
