"""Vector values. Whatever its type, a vector has as many lanes as the target has for float32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.ir.types import BOOL, DType, is_half, kind_of


def _is_machine_float(dtype: DType) -> bool:
    """float16 and bfloat16 are held as their bits."""
    return kind_of(dtype) == "f" and not is_half(dtype)


def scalar_type(dtype: DType) -> str:
    if _is_machine_float(dtype):
        return {4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def vector_type(k: Builder, dtype: DType) -> str:
    return f"<{k.lanes} x {scalar_type(dtype)}>"


def mangled(k: Builder, dtype: DType) -> str:
    """The type, as the name of an intrinsic spells it."""
    return f"v{k.lanes}{'f' if _is_machine_float(dtype) else 'i'}{8 * dtype.itemsize}"


def lane_list(lanes: Sequence[int]) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "fmod": ("frem", "srem", "urem"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "unequal": ("fcmp une", "icmp ne", "icmp ne"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
}


@dataclass(frozen=True)
class Vec:
    k: Builder
    name: str
    dtype: DType

    @property
    def type(self) -> str:
        return vector_type(self.k, self.dtype)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Vec | float) -> Vec:
        return other if isinstance(other, Vec) else literal(self.k, other, self.dtype)

    def apply(self, function: str, other: Vec | float) -> Vec:
        """The machine's own instruction, with none of the guards that an operator's meaning may need."""
        assert self.dtype.kind in "biu" or _is_machine_float(self.dtype), f"{self.dtype} is only bits here"
        instruction = _INSTRUCTIONS[function][{"f": 0, "i": 1}.get(self.dtype.kind, 2)]
        name = self.k.pure(f"{instruction} {self}, {self.like(other).name}")
        return Vec(self.k, name, BOOL if "cmp" in instruction else self.dtype)

    def __add__(self, other: Vec | float) -> Vec:
        return self.apply("add", other)

    def __sub__(self, other: Vec | float) -> Vec:
        return self.apply("subtract", other)

    def __mul__(self, other: Vec | float) -> Vec:
        return self.apply("multiply", other)

    def __truediv__(self, other: Vec | float) -> Vec:
        return self.apply("divide", other)

    def __lt__(self, other: Vec | float) -> Vec:
        return self.apply("less", other)

    def __le__(self, other: Vec | float) -> Vec:
        return self.apply("less_equal", other)

    def __gt__(self, other: Vec | float) -> Vec:
        return self.like(other) < self

    def __neg__(self) -> Vec:
        return Vec(self.k, self.k.pure(f"fneg {self}"), self.dtype) if self.dtype.kind == "f" else self.like(0) - self

    def intrinsic(self, name: str, *others: Vec | float) -> Vec:
        operands = [(self.type, self.like(operand).name) for operand in (self, *others)]
        return Vec(self.k, self.k.call(self.type, f"llvm.{name}.{mangled(self.k, self.dtype)}", *operands), self.dtype)

    def multiply_add(self, factor: Vec | float, addend: Vec | float) -> Vec:
        """Rounded once where the processor can."""
        return self.intrinsic("fmuladd", factor, addend)

    def choose(self, chosen: Vec | float, otherwise: Vec) -> Vec:
        """By lane, where this vector is boolean."""
        return Vec(self.k, self.k.pure(f"select {self}, {otherwise.like(chosen)}, {otherwise}"), otherwise.dtype)

    def convert(self, instruction: str, dtype: DType) -> Vec:
        return Vec(self.k, self.k.pure(f"{instruction} {self} to {vector_type(self.k, dtype)}"), dtype)

    def shuffle(self, lanes: Sequence[int], other: Vec | None = None) -> Vec:
        return Vec(self.k, self.k.pure(f"shufflevector {self}, {other or self}, {lane_list(lanes)}"), self.dtype)

    def lane(self, index: int) -> str:
        return self.k.pure(f"extractelement {self}, i32 {index}")

    def across(self, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        """Combine all lanes, and leave the result in each."""
        total, distance = self, self.k.lanes // 2
        while distance:
            total = combine(total, total.shuffle([lane ^ distance for lane in range(self.k.lanes)]))
            distance //= 2
        return total


def literal(k: Builder, number: object, dtype: DType) -> Vec:
    array = np.asarray(number, dtype)
    if dtype.kind == "b":
        return Vec(k, f"splat (i1 {int(array)})", dtype)
    bits = np.dtype(f"i{dtype.itemsize}")
    pattern = f"splat ({scalar_type(bits)} {array.view(bits)})"
    if not _is_machine_float(dtype):
        return Vec(k, pattern, dtype)
    return Vec(k, k.once(f"bitcast {vector_type(k, bits)} {pattern} to {vector_type(k, dtype)}"), dtype)


def from_lanes(k: Builder, scalars: Sequence[str], dtype: DType) -> Vec:
    """Lanes beyond `scalars` are zero."""
    name = "zeroinitializer"
    for lane, scalar in enumerate(scalars):
        name = k.pure(f"insertelement {vector_type(k, dtype)} {name}, {scalar_type(dtype)} {scalar}, i32 {lane}")
    return Vec(k, name, dtype)


def splat(k: Builder, scalar: str, dtype: DType) -> Vec:
    return from_lanes(k, [scalar], dtype).shuffle([0] * k.lanes)


def lane_numbers(k: Builder, dtype: DType) -> Vec:
    return Vec(k, f"<{', '.join(f'{scalar_type(dtype)} {lane}' for lane in range(k.lanes))}>", dtype)


def transposed(rows: Sequence[Vec]) -> list[Vec]:
    """Of a square block. Each round swaps one bit of the row's number with the same bit of the lane's."""
    block, lanes, bit = list(rows), len(rows), 1
    while bit < lanes:
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        high = [lanes + lane if lane & bit else lane + bit for lane in range(lanes)]
        block = [block[row & ~bit].shuffle(high if row & bit else low, block[row | bit]) for row in range(lanes)]
        bit *= 2
    return block


class Variable:
    """A vector that a loop or a branch may change."""

    def __init__(self, initial: Vec) -> None:
        self._k, self._dtype, self._slot = initial.k, initial.dtype, initial.k.stack(initial.type)
        self.value = initial

    @property
    def value(self) -> Vec:
        name = self._k.emit(f"load {vector_type(self._k, self._dtype)}, ptr {self._slot}")
        return Vec(self._k, name, self._dtype)

    @value.setter
    def value(self, value: Vec) -> None:
        self._k.do(f"store {value}, ptr {self._slot}")
