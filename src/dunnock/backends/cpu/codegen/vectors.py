"""Vector values. Whatever its type, a new vector has the builder's lanes: by default, a register of float32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from dunnock.backends.cpu.codegen.builder import Builder, power_of_two_above
from dunnock.ir.types import BOOL, FLOAT16, DType, is_half, kind_of


def is_machine_float(k: Builder, dtype: DType) -> bool:
    """bfloat16 is held as its bits, and so is float16 where the processor cannot compute in it."""
    return not scalar_type(k, dtype).startswith("i")


def scalar_type(k: Builder, dtype: DType) -> str:
    return _scalar_type(dtype, k.unit.has_half_arithmetic)


@functools.cache
def _scalar_type(dtype: DType, has_halves: bool) -> str:
    if kind_of(dtype) == "f" and (not is_half(dtype) or (dtype == FLOAT16 and has_halves)):
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def vector_type(k: Builder, dtype: DType, lanes: int = 0) -> str:
    return f"<{lanes or k.lanes} x {scalar_type(k, dtype)}>"


def mangled(k: Builder, dtype: DType, lanes: int = 0) -> str:
    """The type, as the name of an intrinsic spells it."""
    return f"v{lanes or k.lanes}{'f' if is_machine_float(k, dtype) else 'i'}{8 * dtype.itemsize}"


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


class Vec:
    def __init__(self, k: Builder, name: str, dtype: DType, lanes: int = 0) -> None:
        self.k = k
        self.name = name
        self.dtype = dtype
        self.lanes = lanes or k.lanes

    @property
    def type(self) -> str:
        return vector_type(self.k, self.dtype, self.lanes)

    @property
    def typed(self) -> tuple[str, str]:
        """As an argument of `Builder.call`."""
        return self.type, self.name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Vec | float) -> Vec:
        if isinstance(other, Vec):
            return other
        with self.k.at_lanes(self.lanes):
            return literal(self.k, other, self.dtype)

    def apply(self, function: str, other: Vec | float) -> Vec:
        """The machine's own instruction, with none of the guards that an operator's meaning may need."""
        assert self.dtype.kind in "biu" or is_machine_float(self.k, self.dtype), f"{self.dtype} is only bits here"
        instruction = _INSTRUCTIONS[function][{"f": 0, "i": 1}.get(self.dtype.kind, 2)]
        name = self.k.pure(f"{instruction} {self}, {self.like(other).name}")
        return Vec(self.k, name, BOOL if "cmp" in instruction else self.dtype, self.lanes)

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
        if self.dtype.kind != "f":
            return self.like(0) - self
        return Vec(self.k, self.k.pure(f"fneg {self}"), self.dtype, self.lanes)

    def intrinsic(self, name: str, *others: Vec | float) -> Vec:
        function = f"llvm.{name}.{mangled(self.k, self.dtype, self.lanes)}"
        result = self.k.call(self.type, function, *(self.like(operand).typed for operand in (self, *others)))
        return Vec(self.k, result, self.dtype, self.lanes)

    def multiply_add(self, factor: Vec | float, addend: Vec | float) -> Vec:
        """Rounded once where the processor can."""
        return self.intrinsic("fmuladd", factor, addend)

    def choose(self, chosen: Vec | float, otherwise: Vec) -> Vec:
        """By lane, where this vector is boolean."""
        name = self.k.pure(f"select {self}, {otherwise.like(chosen)}, {otherwise}")
        return Vec(self.k, name, otherwise.dtype, self.lanes)

    def convert(self, instruction: str, dtype: DType) -> Vec:
        name = self.k.pure(f"{instruction} {self} to {vector_type(self.k, dtype, self.lanes)}")
        return Vec(self.k, name, dtype, self.lanes)

    def reinterpreted(self, dtype: DType) -> Vec:
        """The same bytes, in more or fewer lanes."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Vec(self.k, self.k.pure(f"bitcast {self} to {vector_type(self.k, dtype, lanes)}"), dtype, lanes)

    def shuffle(self, lanes: Sequence[int], other: Vec | None = None) -> Vec:
        name = self.k.pure(f"shufflevector {self}, {other or self}, {lane_list(lanes)}")
        return Vec(self.k, name, self.dtype, len(lanes))

    def spread(self, lane: int) -> Vec:
        """One lane in all."""
        return self.shuffle([lane] * self.lanes)

    def lane(self, index: int) -> str:
        return self.k.pure(f"extractelement {self}, i32 {index}")

    def across(self, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        """Combine all lanes, and leave the result in each."""
        total, distance = self, self.lanes // 2
        while distance:
            total = combine(total, total.shuffle([lane ^ distance for lane in range(self.lanes)]))
            distance //= 2
        return total


def joined(parts: Sequence[Vec]) -> Vec:
    """End to end. The last is repeated until their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    half = power_of_two_above(len(parts)) // 2
    first, second = joined(parts[:half]), joined([*parts[half:], *[parts[-1]] * (2 * half - len(parts))])
    return first.shuffle(range(2 * first.lanes), second)


def literal(k: Builder, number: object, dtype: DType) -> Vec:
    array = np.asarray(number, dtype)
    if dtype.kind == "b":
        return Vec(k, f"splat (i1 {int(array)})", dtype)
    bits = np.dtype(f"i{dtype.itemsize}")
    pattern = f"splat ({scalar_type(k, bits)} {array.view(bits).item()})"
    if not is_machine_float(k, dtype):
        return Vec(k, pattern, dtype)
    return Vec(k, k.once(f"bitcast {vector_type(k, bits)} {pattern} to {vector_type(k, dtype)}"), dtype)


def from_lanes(k: Builder, scalars: Sequence[str], dtype: DType) -> Vec:
    """Lanes beyond `scalars` are zero."""
    name = "zeroinitializer"
    for lane, scalar in enumerate(scalars):
        name = k.pure(f"insertelement {vector_type(k, dtype)} {name}, {scalar_type(k, dtype)} {scalar}, i32 {lane}")
    return Vec(k, name, dtype)


def splat(k: Builder, scalar: str, dtype: DType) -> Vec:
    return from_lanes(k, [scalar], dtype).spread(0)


def lane_numbers(k: Builder, dtype: DType) -> Vec:
    return Vec(k, f"<{', '.join(f'{scalar_type(k, dtype)} {lane}' for lane in range(k.lanes))}>", dtype)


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
        self._like, self._slot = initial, initial.k.stack(initial.type)
        self.value = initial

    @property
    def value(self) -> Vec:
        like = self._like
        return Vec(like.k, like.k.emit(f"load {like.type}, ptr {self._slot}"), like.dtype, like.lanes)

    @value.setter
    def value(self, value: Vec) -> None:
        value.k.do(f"store {value}, ptr {self._slot}")
