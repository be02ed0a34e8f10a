"""x86's narrow multiply-adds. A 32-bit lane holds four bytes: unsigned on the left, signed on the right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from dunnock.backends.cpu.codegen import neon
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.vectors import Vec
from dunnock.backends.cpu.target import Dot
from dunnock.ir.types import INT16, INT32

_PAIR_INTRINSICS = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_SIGN_BITS = 0x80808080 - 2**32
_Operand: TypeAlias = tuple[str, str]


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
    if dot is not Dot.SIGNS:
        return [_as(x, 8)]
    signed = _as(x.apply("xor", _SIGN_BITS), 8)
    return [_magnitudes(x.k, signed), signed]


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
    if dot is Dot.VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * k.lanes}"
        return Vec(k, k.call(total.type, name, total.typed, left[0], right[0]), INT32)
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


def multiply_shorts(x: Vec, w: Vec) -> Vec:
    """The int32 products of int16 weights, and of `x` as `centered_bytes` gives it."""
    if x.k.unit.is_neon:
        return neon.long_product(x, w)
    if x.k.unit.dot is Dot.PORTABLE:
        return x * w.convert("sext", INT32)
    return _pair_sums(x, _as(x, 16), _as(w.convert("zext", INT32), 16))  # Far quicker than a full multiply.


def centered_bytes(x: Vec, zero_point: int) -> Vec:
    return x.convert("zext", INT16 if x.k.unit.is_neon else INT32) - zero_point
