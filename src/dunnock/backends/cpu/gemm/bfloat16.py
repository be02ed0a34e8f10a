"""The bfloat16 micro-kernel. A word of its panel holds one column's weights for two neighbouring depths."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer
from dunnock.backends.cpu.codegen.vectors import Vec
from dunnock.backends.cpu.gemm.accumulators import Accumulators, Prefetch
from dunnock.backends.cpu.gemm.micro_kernel import MicroKernel, in_steps
from dunnock.backends.cpu.target import Dot
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, INT16, INT32, Array, dtype_named


@dataclass(frozen=True)
class BFloat16(MicroKernel):
    """The left elements are adjacent, and their number at each tap is even. The sums are float32."""

    title = "bfloat16 gemm"
    left = INT16

    def steps(self, depth: Dim) -> Dim:
        return depth // 2

    def accumulators(self, k: Builder, rows: int, vectors: int, header: Pointer) -> Accumulators:
        return _PairSums(k, rows, vectors)

    def _fill(self, header: Array, body: Array, weights: Array) -> None:
        pairs = in_steps(weights.astype(dtype_named("bfloat16")), 2)
        body.view(pairs.dtype).reshape(pairs.shape)[...] = pairs


class _PairSums(Accumulators):
    def accumulate(
        self, rows: Sequence[Pointer], stride: Dim, panel: Pointer, depth: Dim, prefetch: Prefetch | None, unroll: int
    ) -> None:
        words = [replace(row, dtype=INT32, alignment=2) for row in rows]
        self._steps(words, 1, panel.of(INT32), depth // 2, prefetch, unroll)

    def _multiply_add(self, total: Vec, element: Vec, weight: Vec) -> Vec:
        k = self._k
        if k.unit.dot is not Dot.PORTABLE:
            type = f"<{2 * k.lanes} x bfloat>"
            operands = ((type, k.pure(f"bitcast {each} to {type}")) for each in (element, weight))
            name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * k.lanes}"
            return Vec(k, k.call(total.type, name, total.typed, *operands), FLOAT32)
        for function, amount in (("and", -1 << 16), ("shift_left", 16)):
            left, right = (each.apply(function, amount).convert("bitcast", FLOAT32) for each in (element, weight))
            total = left.multiply_add(right, total)
        return total
