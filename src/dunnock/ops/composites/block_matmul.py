"""Matrix products with weights of 4 or 8 bits, quantised in blocks along the depth."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.ir import dims
from dunnock.ir.rules import Checker, invalid
from dunnock.ir.types import UINT8, TensorType
from dunnock.ir.values import Composite, Value, apply, cast
from dunnock.ops.composites.int4 import Int4MatMul
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Concat, narrow, reshape, transpose, unsqueeze


@dataclass(frozen=True)
class BlockMatMul(Composite):
    """`a` by the transpose of (level - shift) * scale, or with `adds_shifts`, of level * scale + shift.

    `packed` is uint8 [columns, bytes], with the earlier of two depths in the low bits; the last block may run past the
    depth of `a`. `scales` is [columns, blocks], and `shifts` is that or [1, 1].
    """

    block: int
    bits: int
    adds_shifts: bool = False
    may_quantize: bool = False
    """Whether a back end may round each block of `a` to int8."""

    def infer(
        self, check: Checker, a: TensorType, packed: TensorType, scales: TensorType, shifts: TensorType
    ) -> TensorType:
        if a.rank < 2 or scales.rank != 2 or not dims.is_static(a.shape[-1:]) or self.block * self.bits % 8:
            raise invalid(f"{a} needs a fixed depth, its scales two axes, and its blocks whole bytes")
        columns, blocks = scales.shape[0], dims.ceil_div(a.shape[-1], self.block)
        stored = TensorType(UINT8, (columns, blocks * self.block * self.bits // 8))
        if packed != stored or scales.shape[1] != blocks or shifts.shape not in ((1, 1), scales.shape):
            raise invalid(f"{packed}, {scales} and {shifts} do not make {blocks} blocks of {self.block}")
        return MatMul().infer(check, a, TensorType(scales.dtype, (a.shape[-1], columns)))

    def decompose(self, a: Value, packed: Value, scales: Value, shifts: Value) -> Value:
        if self.bits == 4 and not self.adds_shifts:
            return Int4MatMul(self.block)(a, *(transpose(x, (1, 0)) for x in (packed, scales, shifts)))
        return MatMul()(a, transpose(narrow(self.expanded(packed, scales, shifts), 1, 0, a.shape[-1]), (1, 0)))

    def expanded(self, packed: Value, scales: Value, shifts: Value) -> Value:
        """The real weights, as [columns, depth]."""
        columns, blocks = scales.shape
        if self.bits == 4:
            packed = Concat(2)(*(unsqueeze(half, [2]) for half in (apply("and", packed, 15), packed / 16)))
        levels = cast(reshape(packed, (columns, blocks, self.block)), scales.dtype)
        scale, shift = (unsqueeze(cast(x, scales.dtype), [2]) for x in (scales, shifts))
        real = levels * scale + shift if self.adds_shifts else (levels - shift) * scale
        return reshape(real, (columns, blocks * self.block))


@dataclass(frozen=True)
class TransposedBlockMatMul(Composite):
    """The gradient of the input of `product`, from that of its result and the same packed weights."""

    product: BlockMatMul

    def infer(
        self, check: Checker, g: TensorType, packed: TensorType, scales: TensorType, shifts: TensorType
    ) -> TensorType:
        columns, blocks = scales.shape
        return MatMul().infer(check, g, TensorType(scales.dtype, (columns, blocks * self.product.block)))

    def decompose(self, g: Value, packed: Value, scales: Value, shifts: Value) -> Value:
        return MatMul()(g, self.product.expanded(packed, scales, shifts))
