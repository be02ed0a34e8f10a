"""Narrow multiply-adds. A 32-bit lane holds two bfloat16, or four bytes: unsigned on the left, signed on the right."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.vectors import Vec
from dunnock.backends.cpu.target import Dot
from dunnock.ir.types import FLOAT32, INT32

_PAIR_INTRINSICS = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_SIGN_BITS = 0x80808080 - 2**32


def left_shift(dot: Dot) -> int:
    """What `dot_product` takes from each byte on the left: NEON multiplies only signed by signed."""
    return 128 if dot is Dot.SDOT else 0


def _as(x: Vec, bits: int) -> tuple[str, str]:
    type = f"<{x.k.lanes * 32 // bits} x i{bits}>"
    return type, x.k.pure(f"bitcast {x} to {type}")


def _halves(k: Builder, instruction: str, x: tuple[str, str], amount: int) -> tuple[str, str]:
    return x[0], k.pure(f"{instruction} {x[0]} {x[1]}, splat (i16 {amount})")


def split_left(x: Vec) -> list[tuple[str, str]]:
    """The operands that `dot_product` wants. Without an instruction for it, the even and the odd bytes, widened."""
    if x.k.unit.dot is Dot.SDOT:
        return [_as(x.apply("xor", _SIGN_BITS), 8)]
    if x.k.unit.dot is Dot.VNNI:
        return [_as(x, 8)]
    return [_halves(x.k, "and", _as(x, 16), 255), _halves(x.k, "lshr", _as(x, 16), 8)]


def split_right(w: Vec) -> list[tuple[str, str]]:
    k = w.k
    if k.unit.dot in (Dot.SDOT, Dot.VNNI):
        return [_as(w, 8)]
    return [_halves(k, "ashr", _halves(k, "shl", _as(w, 16), 8), 8), _halves(k, "ashr", _as(w, 16), 8)]


def dot_product(total: Vec, left: Sequence[tuple[str, str]], right: Sequence[tuple[str, str]]) -> Vec:
    """AVX2's own 8-bit multiply-add is not used: it saturates at 16 bits."""
    k = total.k
    if k.unit.dot in (Dot.SDOT, Dot.VNNI):
        name = "aarch64.neon.sdot.v4i32.v16i8" if k.unit.dot is Dot.SDOT else f"x86.avx512.vpdpbusd.{32 * k.lanes}"
        return Vec(k, k.call(total.type, f"llvm.{name}", (total.type, total.name), left[0], right[0]), INT32)
    for x, w in zip(left, right):
        total = total + _pair_sums(total, x, w)
    return total


def _pair_sums(like: Vec, x: tuple[str, str], w: tuple[str, str]) -> Vec:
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
