"""Loads and stores. One of fewer elements than a vector holds touches no byte beyond them."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.vectors import (
    Variable,
    Vec,
    from_lanes,
    lane_list,
    lane_numbers,
    literal,
    mangled,
    scalar_type,
    splat,
    vector_type,
)
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Expr
from dunnock.ir.types import FLOAT32, INT32, INT64, Array, DType

_BYTE = np.dtype(np.uint8)


def first_lanes(k: Builder, count: Dim) -> Vec:
    return lane_numbers(k, INT32) < splat(k, k.pure(f"trunc i64 {k.index(count)} to i32"), INT32)


@dataclass(frozen=True)
class Pointer:
    """Offsets and strides count elements."""

    k: Builder
    name: str
    dtype: DType
    alignment: int | None = None
    """In bytes, where it is less than an element's size."""
    is_invariant: bool = False
    """Whether the kernel leaves this memory as it is, so that a vector which is at hand need not be loaded again."""

    @property
    def _stored(self) -> DType:
        return _BYTE if self.dtype.kind == "b" else self.dtype

    @property
    def _element(self) -> str:
        return scalar_type(self.k, self._stored)

    @property
    def _aligned(self) -> str:
        return f"ptr {self.name}, align {self.alignment or self.dtype.itemsize}"

    def __add__(self, offset: Dim) -> Pointer:
        # The constant goes last, so that neighbouring elements share a register and differ by a displacement.
        fixed = offset.terms.get((), 0) if isinstance(offset, Expr) else offset
        name = self.name
        for part in (offset - fixed, fixed):
            if part != 0:
                name = self.k.pure(f"getelementptr {self._element}, ptr {name}, i64 {self.k.index(part)}")
        return Pointer(self.k, name, self.dtype, self.alignment, self.is_invariant)

    def of(self, dtype: DType) -> Pointer:
        """The same address, as one of other elements."""
        return replace(self, dtype=dtype)

    def unless(self, condition: Dim, otherwise: Pointer) -> Pointer:
        """This pointer, or `otherwise` where `condition` holds."""
        if isinstance(condition, int):
            return otherwise if condition else self
        name = self.k.pure(f"select i1 {self.k.is_true(condition)}, ptr {otherwise.name}, ptr {self.name}")
        return replace(self, name=name)

    def scalar(self) -> str:
        return self._read(self._element)

    def _read(self, type: str) -> str:
        return (self.k.pure if self.is_invariant else self.k.emit)(f"load {type}, {self._aligned}")

    def set_scalar(self, value: str) -> None:
        self.k.do(f"store {self._element} {value}, {self._aligned}")

    def integer(self) -> Expr:
        """The int64 here, as a term for index arithmetic."""
        return self.k.integer(self.scalar())

    def set_integer(self, value: Dim) -> None:
        self.set_scalar(self.k.index(value))

    def prefetch(self) -> None:
        """Into the second-level cache. The address need not be valid."""
        self.k.call("void", "llvm.prefetch.p0", ("ptr", self.name), ("i32", "0"), ("i32", "2"), ("i32", "1"))

    def load(self, count: Dim | None = None, stride: Dim = 1) -> Vec:
        """Lanes beyond `count` hold zero, or with a stride of 0, the one element."""
        loaded = self._load(self.k.lanes if count is None else count, stride)
        return loaded.apply("unequal", 0) if self.dtype.kind == "b" else loaded

    def store(self, value: Vec, count: Dim | None = None, stride: Dim = 1) -> None:
        k, count = self.k, value.lanes if count is None else count
        value = value.convert("zext", _BYTE) if self.dtype.kind == "b" else value
        if stride != 1 and isinstance(count, int):
            for lane in range(count):
                (self + lane * stride).set_scalar(value.lane(lane))
        elif stride != 1:
            for position in k.loop(count):
                (self + position * stride).set_scalar(k.pure(f"extractelement {value}, i64 {k.index(position)}"))
        elif count == value.lanes:
            k.do(f"store {value}, {self._aligned}")
        elif isinstance(count, int) and self._is_narrowed(count):
            narrow = k.pure(f"shufflevector {value}, {value}, {lane_list(range(count))}")
            k.do(f"store <{count} x {self._element}> {narrow}, {self._aligned}")
        else:
            mask = first_lanes(k, count)
            function = f"llvm.masked.store.{mangled(k, value.dtype)}.p0"
            k.call("void", function, (value.type, value.name), ("ptr", self.name), (mask.type, mask.name))

    def _is_narrowed(self, count: int) -> bool:
        return not self.k.unit.has_masks or count.bit_count() == 1

    def _load(self, count: Dim, stride: Dim) -> Vec:
        k, dtype = self.k, self._stored
        type = vector_type(k, dtype)
        if stride == 0:
            return splat(k, self.scalar(), dtype)
        if stride != 1:
            return self._gather(count, stride)
        if count == k.lanes:
            return Vec(k, self._read(type), dtype)
        if isinstance(count, int) and self._is_narrowed(count):
            narrow = f"<{count} x {self._element}>"
            loaded = self._read(narrow)
            lanes = lane_list([min(lane, count) for lane in range(k.lanes)])
            return Vec(k, k.pure(f"shufflevector {narrow} {loaded}, {narrow} zeroinitializer, {lanes}"), dtype)
        mask = first_lanes(k, count)
        arguments = ("ptr", self.name), (mask.type, mask.name), (type, "zeroinitializer")
        return Vec(k, k.call(type, f"llvm.masked.load.{mangled(k, dtype)}.p0", *arguments), dtype)

    def _gather(self, count: Dim, stride: Dim) -> Vec:
        """By scalar loads, which outrun the gather instruction on most cores."""
        k, dtype = self.k, self._stored
        if isinstance(count, int) and isinstance(stride, int):
            return from_lanes(k, [(self + lane * stride).scalar() for lane in range(count)], dtype)
        result = Variable(literal(k, 0, dtype))
        is_dense = dims.equal(stride, 1)
        for _ in k.when(is_dense):
            result.value = self._load(count, 1)
        for _ in k.when(1 - is_dense):
            held = k.hold(stride)
            scalars = [(self + dims.minimum(lane, count - 1) * held).scalar() for lane in range(k.lanes)]
            result.value = first_lanes(k, count).choose(from_lanes(k, scalars, dtype), result.value)
        return result.value


def operand(k: Builder, slot: int, dtype: DType) -> Pointer:
    """Each operand takes two words of the arguments: a place in the table of addresses, and a byte offset."""
    if k.context.operands is not None:
        return Pointer(k, k.context.operands[slot], dtype)
    base = k.once(f"load ptr, ptr {k.once(f'getelementptr ptr, ptr %addresses, i64 {k.argument(2 * slot)}')}")
    return Pointer(k, k.once(f"getelementptr i8, ptr {base}, i64 {k.argument(2 * slot + 1)}"), dtype)


def scratch(k: Builder, dtype: DType = FLOAT32) -> Pointer:
    return Pointer(k, k.context.scratch, dtype)


def memo(k: Builder) -> Pointer:
    return Pointer(k, k.context.memo, INT64)


def fault(k: Builder) -> Pointer:
    return Pointer(k, "%fault", INT64)


def on_stack(k: Builder, count: int, dtype: DType = FLOAT32) -> Pointer:
    return Pointer(k, k.stack(f"[{count} x {scalar_type(k, dtype)}]"), dtype)


def embedded(k: Builder, data: Array) -> Pointer:
    """A constant within the kernel's own code."""
    content = data.tobytes()
    name, escaped = f"@data.{hashlib.sha256(content).hexdigest()}", "\\" + content.hex("\\")
    k.declare(f'{name} = private constant [{len(content)} x i8] c"{escaped}", align 64')
    return Pointer(k, name, data.dtype)
