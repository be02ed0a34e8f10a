"""Narrow multiply-adds. A 32-bit lane holds two bfloat16, or four bytes: unsigned on the left, signed on the right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.vectors import Vec
from dunnock.backends.cpu.target import Dot
from dunnock.ir.types import FLOAT32, INT32, Array

_PAIR_INTRINSICS = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_SIGN_BITS = 0x80808080 - 2**32
_Operand: TypeAlias = tuple[str, str]


def best_for(dot: Dot, weights: Array, *, has_few_rows: bool) -> Dot:
    """AVX2's 8-bit multiply-add saturates at 16 bits. Known weights may allow a cheaper way round that."""
    if dot is not Dot.MAGNITUDES:
        return dot
    least = weights.min(initial=0)
    if least >= -64 and weights.max(initial=0) <= 64:
        return Dot.SMALL_WEIGHTS
    return Dot.SIGNS if has_few_rows and least > -128 else dot


def excess(dot: Dot, weights: Array, zero_point: int, axes: tuple[int, ...]) -> Array:
    """What `dot_product` sums along `axes` where every byte on the left is the zero point."""
    total: Array = weights.sum(axes, INT32) * (zero_point - 128 * (dot in (Dot.SDOT, Dot.MAGNITUDES, Dot.SIGNS)))
    return total + np.minimum(weights, 0).sum(axes, INT32) if dot is Dot.MAGNITUDES else total


def _as(x: Vec, bits: int) -> _Operand:
    type = f"<{x.k.lanes * 32 // bits} x i{bits}>"
    return type, x.k.pure(f"bitcast {x} to {type}")


def _halves(k: Builder, instruction: str, x: _Operand, amount: int) -> _Operand:
    return x[0], k.pure(f"{instruction} {x[0]} {x[1]}, splat (i16 {amount})")


def _magnitudes(k: Builder, x: _Operand) -> _Operand:
    return x[0], k.call(x[0], f"llvm.abs.v{4 * k.lanes}i8", x, ("i1", "false"))


def split_left(dot: Dot, x: Vec) -> list[_Operand]:
    """The operands that `dot_product` wants. Without an instruction for it, the even and the odd bytes, widened."""
    if dot in (Dot.PAIRS, Dot.PORTABLE):
        return [_halves(x.k, "and", _as(x, 16), 255), _halves(x.k, "lshr", _as(x, 16), 8)]
    if dot not in (Dot.SDOT, Dot.SIGNS):
        return [_as(x, 8)]
    signed = _as(x.apply("xor", _SIGN_BITS), 8)
    return [signed] if dot is Dot.SDOT else [_magnitudes(x.k, signed), signed]


def split_right(dot: Dot, w: Vec) -> list[_Operand]:
    k = w.k
    if dot in (Dot.PAIRS, Dot.PORTABLE):
        return [_halves(k, "ashr", _halves(k, "shl", _as(w, 16), 8), 8), _halves(k, "ashr", _as(w, 16), 8)]
    type, weights = _as(w, 8)
    if dot is not Dot.MAGNITUDES:
        return [(type, weights)]
    signs = k.pure(f"ashr {type} {weights}, splat (i8 7)")
    return [_magnitudes(k, (type, weights)), (type, k.pure(f"xor {type} {signs}, splat (i8 -128)"))]


def dot_product(dot: Dot, total: Vec, left: Sequence[_Operand], right: Sequence[_Operand]) -> Vec:
    k = total.k
    if dot in (Dot.SDOT, Dot.VNNI):
        name = "aarch64.neon.sdot.v4i32.v16i8" if dot is Dot.SDOT else f"x86.avx512.vpdpbusd.{32 * k.lanes}"
        return Vec(k, k.call(total.type, f"llvm.{name}", (total.type, total.name), left[0], right[0]), INT32)
    if dot is Dot.SMALL_WEIGHTS:
        return total + _byte_sums(total, left[0], right[0])
    if dot is Dot.SIGNS:
        type = right[0][0]
        return total + _byte_sums(total, left[0], (type, k.call(type, "llvm.x86.avx2.psign.b", right[0], left[1])))
    if dot is Dot.MAGNITUDES:
        # The flips make x - 128 of a byte, or 127 - x beside a negative weight. Two such by 128 fit in 16 bits.
        (type, levels), (magnitudes, (_, flips)) = left[0], right
        return total + _byte_sums(total, magnitudes, (type, k.pure(f"xor {type} {levels}, {flips}")))
    for x, w in zip(left, right):
        total = total + _pair_sums(total, x, w)
    return total


def _byte_sums(like: Vec, unsigned: _Operand, signed: _Operand) -> Vec:
    pairs = like.k.call("<16 x i16>", "llvm.x86.avx2.pmadd.ub.sw", unsigned, signed)
    return _pair_sums(like, ("<16 x i16>", pairs), ("<16 x i16>", "splat (i16 1)"))


def _pair_sums(like: Vec, x: _Operand, w: _Operand) -> Vec:
    k = like.k
    if k.unit.dot is not Dot.PORTABLE:
        return Vec(k, k.call(like.type, _PAIR_INTRINSICS[k.lanes], x, w), INT32)
    # A byte by a byte fits in 16 bits.
    products = k.pure(f"mul {x[0]} {x[1]}, {w[1]}")
    pairs = Vec(k, k.pure(f"bitcast {x[0]} {products} to {like.type}"), INT32)
    return pairs.apply("shift_left", 16).apply("shift_right", 16) + pairs.apply("shift_right", 16)


def widen_short(w: Vec) -> Vec:
    """An int16 vector, as `multiply_shorts` wants its right operand."""
    return w.convert("sext" if w.k.unit.dot in (Dot.SDOT, Dot.PORTABLE) else "zext", INT32)


def multiply_shorts(x: Vec, w: Vec) -> Vec:
    """The products of int32 lanes whose values fit in 16 bits. On x86, that is far quicker than a full multiply."""
    if x.k.unit.dot in (Dot.SDOT, Dot.PORTABLE):
        return x * w
    return _pair_sums(x, _as(x, 16), _as(w, 16))


def bfloat_product(total: Vec, x: Vec, w: Vec) -> Vec:
    k = total.k
    if k.unit.dot is not Dot.PORTABLE:
        type = f"<{2 * k.lanes} x bfloat>"
        operands = ((type, k.pure(f"bitcast {each} to {type}")) for each in (x, w))
        name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * k.lanes}"
        return Vec(k, k.call(total.type, name, (total.type, total.name), *operands), FLOAT32)
    for function, amount in (("and", -1 << 16), ("shift_left", 16)):
        left, right = (each.apply(function, amount).convert("bitcast", FLOAT32) for each in (x, w))
        total = left.multiply_add(right, total)
    return total
