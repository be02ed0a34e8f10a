"""Kernels within another, which hand each other small pieces through the thread's cache and not whole tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dunnock.backends.cpu.codegen.builder import Builder, Context
from dunnock.backends.cpu.codegen.memory import Pointer, on_stack, operand
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.types import INT64, UINT8


@dataclass(frozen=True)
class Moving:
    """An operand of the chain. `strides` are the bytes that it moves by with each coordinate of the piece."""

    slot: int
    strides: Shape


@dataclass(frozen=True)
class Part:
    """A kernel for one piece. An int among its operands is the number of a place in scratch."""

    kernel: Kernel
    operands: tuple[Moving | int, ...]

    def entered(self, k: Builder, piece: Sequence[Dim], held: Sequence[Pointer], spare: Pointer) -> Iterator[None]:
        pointers = (
            held[each]
            if isinstance(each, int)
            else operand(k, each.slot, UINT8) + sum(at * stride for at, stride in zip(piece, each.strides))
            for each in self.operands
        )
        outer, own_memo = k.context, on_stack(k, 1, INT64)
        own_memo.set_scalar("-1")
        k.context = Context(spare.name, own_memo.name, tuple(pointer.name for pointer in pointers))
        yield
        k.context = outer

    def emit(self, k: Builder, piece: Sequence[Dim], held: Sequence[Pointer], spare: Pointer) -> None:
        for _ in self.entered(k, piece, held, spare):
            self.kernel.emit(k)


def spare_bytes(*parts: Part | None) -> Dim:
    return dims.maximum(*(part.kernel.scratch_bytes for part in parts if part is not None))
