"""Exact products of 8-bit tensors, with any signedness and zero points, on the one form that the primitives take."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dunnock.ir.rules import Checker, invalid, with_extent
from dunnock.ir.types import INT8, INT16, INT32, UINT8, TensorType
from dunnock.ir.values import Cast, Composite, Value, apply, cast, constant, is_call, scalar_of
from dunnock.ops.constant_folding import ConstantFolder
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import broadcast_to, reshape, unsqueeze
from dunnock.ops.primitives.reduction import reduce

SIGN_SHIFT = 128


def flip_sign(x: Value) -> Value:
    """int8 to the uint8 that is 128 more, or back."""
    if (original := unflipped(x)) is not None:
        return original
    return cast(apply("xor", cast(x, UINT8), SIGN_SHIFT), UINT8 if x.dtype == INT8 else INT8)


def unflipped(x: Value) -> Value | None:
    """The uint8 value that `flip_sign` made `x` from, if it did."""
    if x.dtype != INT8 or not isinstance(x.op, Cast):
        return None
    (flipped,) = x.inputs
    is_flip = flipped.dtype == UINT8 and is_call(flipped, "xor") and scalar_of(flipped.inputs[1]) == SIGN_SHIFT
    return flipped.inputs[0] if is_flip and flipped.inputs[0].shape == x.shape else None


@dataclass(frozen=True)
class IntegerGemm(Composite):
    """product(x - x_zero, w - w_zero) in int32, where padding counts as zero. The inputs are x, w, x_zero and w_zero.

    `x` and `w` are int8 or uint8, and the zero points are int32 that broadcast against the result: `w_zero` may vary
    by column, and for a matrix product, `x_zero` by row.
    """

    product: Conv | MatMul

    def infer(self, check: Checker, x: TensorType, w: TensorType, *zero_points: TensorType) -> TensorType:
        if not {x.dtype, w.dtype} <= {INT8, UINT8}:
            raise invalid(f"its operands must be int8 or uint8, but are {x} and {w}")
        return self.product.infer(check, TensorType(UINT8, x.shape), TensorType(INT8, w.shape))

    def decompose(self, x: Value, w: Value, x_zero: Value, w_zero: Value) -> Value:
        if x.dtype == INT8:
            x, x_zero = flip_sign(x), x_zero + SIGN_SHIFT
        known = ConstantFolder()(x_zero)
        if known is not None and known.size == 1 and 0 <= known.item() <= 255:
            return _with_weight_zero(replace(self.product, zero_point=int(known.item())), x, w, w_zero)
        total = _with_weight_zero(self.product, x, w, w_zero)
        if isinstance(self.product, MatMul):
            return total - x_zero * reduce("add", cast(w, INT32) - w_zero, [w.rank - 2])
        ones = broadcast_to(constant(1, UINT8), with_extent(x.shape, 0, 1))
        return total - x_zero * _with_weight_zero(self.product, ones, w, w_zero)


def _with_weight_zero(product: Conv | MatMul, x: Value, w: Value, w_zero: Value) -> Value:
    if isinstance(product, Conv) and product.is_depthwise(w.shape):
        return product(x, cast(w, INT16) - cast(w_zero, INT16))
    if w.dtype == UINT8:
        w, w_zero = flip_sign(w), w_zero - SIGN_SHIFT
    total = product(x, w)
    if (known := ConstantFolder()(w_zero)) is not None and not np.any(known):
        return total
    # The sum of each patch is its product with a column of ones.
    groups = product.groups if isinstance(product, Conv) else 1
    depth = w.shape[:-1] if isinstance(product, Conv) else w.shape[-2:-1]
    sums = product(x, broadcast_to(constant(1, INT8), (*depth, groups)))
    if groups > 1:
        sums = broadcast_to(unsqueeze(sums, [-1]), (*sums.shape, w.shape[-1] // groups))
        sums = reshape(sums, total.shape)
    return total - sums * w_zero
