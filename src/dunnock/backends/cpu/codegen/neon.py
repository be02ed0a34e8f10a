"""NEON instructions that LLVM does not find by itself. A vector of several registers goes a register at a time."""

from __future__ import annotations

import numpy as np

from dunnock.backends.cpu.codegen.vectors import Vec, joined, mangled, vector_type
from dunnock.ir.types import INT8, INT16, INT32, UINT8, DType
from dunnock.ops.composites.quantization import Saturate

REGISTER_BYTES = 16
_LARGEST_ZERO_POINT = 1 << 14
"""With it, a sum that saturated in 16 bits still lies beyond every byte."""


def instruction(name: str, dtype: DType, *operands: Vec, is_overloaded_twice: bool = False) -> Vec:
    """One that keeps the number of lanes, and gives them `dtype`. The widest of its types fills a register."""
    k = operands[0].k
    total = operands[0].lanes
    lanes = REGISTER_BYTES // max(dtype.itemsize, operands[0].dtype.itemsize)
    results = []
    with k.at_lanes(lanes):
        types = [dtype, operands[0].dtype] if is_overloaded_twice else [dtype]
        function = ".".join([f"llvm.aarch64.neon.{name}", *(mangled(k, each) for each in types)])
        for start in range(0, total, lanes):
            pieces = [x.shuffle([start + lane % total for lane in range(lanes)]) for x in operands]
            results.append(Vec(k, k.call(vector_type(k, dtype), function, *(x.typed for x in pieces)), dtype, lanes))
    return joined(results) if total >= lanes else results[0].shuffle(range(total))


def long_product(a: Vec, b: Vec) -> Vec:
    """Of signed lanes, in twice their width. LLVM joins an addition after it into `smlal`."""
    return instruction("smull", INT16 if a.dtype == INT8 else INT32, a, b)


def add_pairs(total: Vec, shorts: Vec) -> Vec:
    """`sadalp`: each int32 of `total` gains two neighbouring int16."""
    k = total.k
    return total + Vec(k, k.call(total.type, "llvm.aarch64.neon.saddlp.v4i32.v8i16", shorts.typed), INT32, total.lanes)


def swap_lanes(shorts: Vec, bit: int) -> Vec:
    """`rev32` or `rev64`: each int16 changes places with the one whose number differs in `bit`, which is 1 or 2."""
    lanes = shorts.reinterpreted(INT32) if bit == 2 else shorts
    return lanes.shuffle([lane ^ 1 for lane in range(lanes.lanes)]).reinterpreted(INT16)


def matrix_product(name: str, total: Vec, left: Vec, right: Vec) -> Vec:
    """`sdot` or `usmmla`, on the bytes of two registers."""
    k = total.k
    operands = (x.reinterpreted(INT8).typed for x in (left, right))
    return Vec(k, k.call(total.type, f"llvm.aarch64.neon.{name}.v4i32.v16i8", total.typed, *operands), INT32, 4)


def saturates(op: Saturate) -> bool:
    return op.dtype.itemsize == 1 and abs(op.zero_point) <= _LARGEST_ZERO_POINT


def round_and_clamp(x: Vec, op: Saturate) -> Vec:
    """The narrowing instructions saturate, so the bounds cost nothing where they are those of the type."""
    limits, sign = np.iinfo(op.dtype), "u" if op.dtype == UINT8 else "s"
    if op.low != op.zero_point:  # Otherwise NaN, which converts to 0, gives `low` as it should.
        x = x.intrinsic("maximumnum", op.low - op.zero_point)
    shorts = instruction("sqxtn", INT16, instruction("fcvtns", INT32, x, is_overloaded_twice=True))
    if op.zero_point:
        shorts = shorts.intrinsic("sadd.sat", op.zero_point)
    result = instruction("sqxtun" if op.dtype == UINT8 else "sqxtn", op.dtype, shorts)
    if op.low == op.zero_point > limits.min:
        result = result.intrinsic(f"{sign}max", op.low)
    return result.intrinsic(f"{sign}min", op.high) if op.high < limits.max else result
