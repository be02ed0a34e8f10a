"""Scalar functions in LLVM IR, for the code round the kernels: evaluating sizes, and an export's entry points."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from dunnock.ir import dims
from dunnock.ir.dims import Atom, Dim, Expr


class Function:
    def __init__(self, head: str) -> None:
        self._head = f"define {head} nounwind {{"
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def words(self, count: int) -> str:
        """On the stack, once for the whole call, even where this stands in a loop."""
        name = f"%v{next(self._numbers)}"
        self._entry.append(f"{name} = alloca [{max(count, 1)} x i64]")
        return name

    def at(self, base: str, offset: int | str) -> str:
        return self.emit(f"getelementptr i8, ptr {base}, i64 {offset}")

    def load(self, base: str, word: int) -> str:
        return self.emit(f"load i64, ptr {self.at(base, 8 * word)}")

    def store(self, value: str, base: str, word: int) -> None:
        self.do(f"store {value}, ptr {self.at(base, 8 * word)}")

    def copy(self, destination: str, source: str, size: int | str) -> None:
        self.do(f"call void @llvm.memcpy.p0.p0.i64(ptr {destination}, ptr {source}, i64 {size}, i1 false)")

    def when(self, condition: str) -> Iterator[None]:
        body, after = f"b{next(self._numbers)}", f"b{next(self._numbers)}"
        self.do(f"br i1 {self.emit(condition)}, label %{body}, label %{after}\n{body}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    def ending(self, instruction: str) -> str:
        return "\n".join([self._head, *self._entry, *self._lines, instruction, "}"])


class SizeEmitter:
    """Evaluates extents as `Sizes` does. `leaf` gives a named dimension, or a function that only Python knows.

    It reuses what it has computed, so each serves one straight run of code.
    """

    def __init__(self, f: Function, leaf: Callable[[Atom], str]) -> None:
        self._f = f
        self._leaf = leaf
        self._known: dict[Expr | Atom, str] = {}

    def __call__(self, dim: Dim) -> str:
        if not isinstance(dim, Expr):
            return str(dim)
        if dim not in self._known:
            total = "0"
            # Sorted, since the text is the key of the cache.
            for atoms, factor in sorted(dim.terms.items(), key=lambda term: sorted(map(str, term[0]))):
                term = str(factor)
                for atom in sorted(atoms, key=str):
                    term = self._f.emit(f"mul i64 {self._atom(atom)}, {term}")
                total = self._f.emit(f"add i64 {total}, {term}")
            self._known[dim] = total
        return self._known[dim]

    def _atom(self, atom: Atom) -> str:
        if atom not in self._known:
            self._known[atom] = self._call(atom) if atom.head in dims.BUILT_IN else self._leaf(atom)
        return self._known[atom]

    def _choice(self, condition: str, chosen: str, otherwise: str) -> str:
        return self._f.emit(f"select i1 {self._f.emit(condition)}, i64 {chosen}, i64 {otherwise}")

    def _call(self, atom: Atom) -> str:
        first, *others = map(self, atom.arguments)
        if atom.name == "floor":
            return self._floor(first, others[0])
        if atom.name in ("is_zero", "is_non_negative"):
            return self._choice(f"icmp {'eq' if atom.name == 'is_zero' else 'sge'} i64 {first}, 0", "1", "0")
        for other in others:
            keeps = {"min": f"slt i64 {first}, {other}", "max": f"sgt i64 {first}, {other}"}
            first = self._choice(f"icmp {keeps.get(atom.name, f'ne i64 {first}, 1')}", first, other)
        return first

    def _floor(self, a: str, b: str) -> str:
        """Dividing by 0 gives 0."""
        emit = self._f.emit
        divisor = self._choice(f"icmp eq i64 {b}, 0", "1", b)
        quotient = emit(f"sdiv i64 {a}, {divisor}")
        rest = emit(f"srem i64 {a}, {divisor}")
        borrow = emit(f"ashr i64 {emit(f'xor i64 {rest}, {divisor}')}, 63")  # -1 where their signs differ.
        rounded = emit(f"add i64 {quotient}, {self._choice(f'icmp eq i64 {rest}, 0', '0', borrow)}")
        return self._choice(f"icmp eq i64 {b}, 0", "0", rounded)
