"""A program's table of steps for all sizes: its fixed words, and a generated function that fills in the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.backends.cpu.codegen.plain import Function, SizeEmitter
from dunnock.backends.protocol import aligned
from dunnock.ir import dims
from dunnock.ir.dims import Atom, Dim, Expr
from dunnock.ir.types import INT64, DType
from dunnock.ir.values import Extents

FILL_PARAMETERS = "ptr %leaves, ptr %table, ptr %stores, i64 %count"


@dataclass(frozen=True)
class _Bits:
    """A number as an element of a tensor, which need not be an integer."""

    dtype: DType

    def __call__(self, number: float) -> int:
        stored = Extents((number,), (), self.dtype).evaluate().tobytes()  # type: ignore[arg-type]
        return int.from_bytes(stored, "little", signed=True)


def block_offsets(word_count: int, blocks: Sequence[Extents]) -> list[int]:
    """Where each tensor of extents lies in a table, after its words, and then where the table ends."""
    offsets = [aligned(8 * word_count)]
    for block in blocks:
        offsets.append(offsets[-1] + aligned(len(block.values) * block.dtype.itemsize))
    return offsets


class StepTable:
    """`template` is whole where there are no `stores`. Each of those is a formula's number, an offset and a width.

    The fill function is given `leaves`: the named dimensions, and any functions of them that only Python knows.
    """

    def __init__(self, words: Sequence[Dim], blocks: Sequence[Extents]) -> None:
        *starts, size = block_offsets(len(words), blocks)
        self.template = np.zeros(size, np.uint8)
        self.template.view(INT64)[: len(words)] = [word if isinstance(word, int) else 0 for word in words]
        open_words = [(word, 8 * place, 8) for place, word in enumerate(words) if isinstance(word, Expr)]
        for start, block in zip(starts, blocks):
            width = block.dtype.itemsize
            for place, value in enumerate(block.values):
                offset = start + place * width
                if not isinstance(value, Expr):
                    self.template[offset : offset + width].view(block.dtype)[:] = Extents(
                        (value,), (1,), block.dtype
                    ).evaluate()
                else:
                    is_integer = block.dtype.kind == "i"
                    open_words.append((value if is_integer else dims.call(_Bits(block.dtype), value), offset, width))
        numbers = {formula: number for number, formula in enumerate(dict.fromkeys(each[0] for each in open_words))}
        self.stores = np.array([(numbers[formula], *place) for formula, *place in open_words], INT64)
        self.leaves: list[Atom] = []
        self._body = self._evaluating(list(numbers))

    def _evaluating(self, formulas: Sequence[Expr]) -> str:
        """Layers repeat a few formulas many times, so the code computes each once, and a loop deals them out."""
        f = Function(f"void @{{name}}({FILL_PARAMETERS})")

        def leaf(atom: Atom) -> str:
            self.leaves.append(atom)
            return f.load("%leaves", len(self.leaves) - 1)

        values = f.words(len(formulas))
        evaluate = SizeEmitter(f, leaf)
        for number, formula in enumerate(formulas):
            f.store(f"i64 {evaluate(formula)}", values, number)
        f.do("br label %start\nstart:\nbr label %deal\ndeal:")
        f.do("%place = phi i64 [0, %start], [%following, %dealt]")
        store = f.emit("getelementptr [3 x i64], ptr %stores, i64 %place")
        value = f.emit(f"load i64, ptr {f.emit(f'getelementptr i64, ptr {values}, i64 {f.load(store, 0)}')}")
        destination = f.at("%table", f.load(store, 1))
        f.do(f"switch i64 {f.load(store, 2)}, label %w8 [i64 4, label %w4 i64 2, label %w2 i64 1, label %w1]")
        for width in (8, 4, 2, 1):
            f.do(f"w{width}:")
            narrow = value if width == 8 else f.emit(f"trunc i64 {value} to i{8 * width}")
            f.do(f"store i{8 * width} {narrow}, ptr {destination}\nbr label %dealt")
        f.do("dealt:\n%following = add i64 %place, 1")
        f.do(f"br i1 {f.emit('icmp ult i64 %following, %count')}, label %deal, label %done\ndone:")
        return f.ending("ret void")

    def source(self, name: str) -> str:
        return self._body.replace("@{name}", f"@{name}")
