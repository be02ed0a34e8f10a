"""Which 8-bit micro-kernel suits a core and its weights."""

from __future__ import annotations

from dunnock.backends.cpu.gemm.int8 import SIGN_SHIFT, Int8
from dunnock.backends.cpu.gemm.int8_neon import DotProduct, MatrixProduct, Widening, could_overflow_pairs
from dunnock.backends.cpu.target import Dot
from dunnock.ir.types import Array

_LARGEST_SMALL_WEIGHT = 64


def int8_micro_kernel(dot: Dot, zero_point: int, weights: Array | None, *, has_few_rows: bool) -> Int8:
    """`weights` is None where they arrive at run time."""
    if dot is Dot.WIDENING:
        adds_pairs = weights is not None and not could_overflow_pairs(weights)
        return Widening(dot, zero_point, adds_pairs, is_permuted=weights is not None)
    if dot is Dot.I8MM and weights is not None and not has_few_rows:
        return MatrixProduct(dot, zero_point)
    if dot in (Dot.SDOT, Dot.I8MM):
        return DotProduct(Dot.SDOT, zero_point)
    if dot is Dot.MAGNITUDES and weights is not None:
        # AVX2's 8-bit multiply-add saturates at 16 bits. Known weights may allow a cheaper way round that.
        least = int(weights.min(initial=0))
        if max(-least, weights.max(initial=0)) <= _LARGEST_SMALL_WEIGHT:
            dot = Dot.SMALL_WEIGHTS
        elif has_few_rows and least > -SIGN_SHIFT:
            dot = Dot.SIGNS
    return Int8(dot, zero_point)
