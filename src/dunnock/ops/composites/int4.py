"""Matrix products with int4 weights, quantised in blocks along the depth."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.ir import dims
from dunnock.ir.rules import Checker, invalid
from dunnock.ir.types import UINT8, TensorType
from dunnock.ir.values import Composite, Value, apply, cast
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Concat, narrow, reshape, unsqueeze


@dataclass(frozen=True)
class Int4MatMul(Composite):
    """`a` by (int4 - zero_point) * scale. A back end that claims it never holds the weights whole as floats.

    `packed` is uint8 [blocks * block / 2, columns], with the earlier of two depths in the low bits; the last block may
    run past the depth of `a`. `scales` is [blocks, columns], and `zero_points`, of any type, broadcasts to that.
    """

    block: int

    def infer(
        self, check: Checker, a: TensorType, packed: TensorType, scales: TensorType, zero_points: TensorType
    ) -> TensorType:
        if (
            a.rank < 2
            or scales.rank != 2
            or zero_points.rank != 2
            or self.block % 2
            or not dims.is_static(a.shape[-1:])
        ):
            raise invalid(f"{a} needs a fixed depth, its scales and zero points two axes, and its blocks an even size")
        blocks, columns = dims.ceil_div(a.shape[-1], self.block), scales.shape[1]
        fits = all(extent in (1, whole) for extent, whole in zip(zero_points.shape, scales.shape))
        if not fits or (packed.dtype, packed.shape, scales.shape[0]) != (
            UINT8,
            (blocks * self.block // 2, columns),
            blocks,
        ):
            raise invalid(f"{packed}, {scales} and {zero_points} do not make {blocks} blocks of {self.block}")
        return MatMul().infer(check, a, TensorType(scales.dtype, (a.shape[-1], columns)))

    def decompose(self, a: Value, packed: Value, scales: Value, zero_points: Value) -> Value:
        blocks, columns = scales.shape
        pairs = Concat(1)(*(unsqueeze(half, [1]) for half in (apply("and", packed, 15), packed / 16)))
        levels = cast(reshape(pairs, (blocks, self.block, columns)), a.dtype)
        weights = (levels - cast(unsqueeze(zero_points, [1]), a.dtype)) * unsqueeze(scales, [1])
        return MatMul()(a, narrow(reshape(weights, (blocks * self.block, columns)), 0, 0, a.shape[-1]))
