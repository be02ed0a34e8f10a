"""Emits one kernel as LLVM IR: control flow, and integer arithmetic written as `Dim` expressions.

Python's `for` unrolls. `for i in k.loop(n)` emits a loop, and `for _ in k.when(c)` a branch; their bodies run once, or
not at all where it is known that the code would never be reached.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from dunnock.backends.cpu.target import VectorUnit
from dunnock.ir import dims
from dunnock.ir.dims import Atom, Bounds, Dim, Expr

PARAMETERS = "ptr %arguments, ptr %addresses, i64 %first, i64 %last, ptr %scratch, ptr %memo, ptr %fault"
"""Of every kernel. It does the tasks from `first` up to `last`. `memo` is a word that is -1 when a thread starts a
step, in which the kernel may note what `scratch` holds. `fault` is a flag and the offending value."""

_UNBOUNDED = (-math.inf, math.inf)
_SERIALS = itertools.count(1)


@dataclass(frozen=True)
class Argument:
    """An extent that a kernel is given at run time, as the word at `index` of its arguments."""

    index: int
    is_signed: bool

    def __call__(self) -> int:
        raise AssertionError("only machine code knows this value")

    def as_dim(self) -> Expr:
        return dims.call(self, within=_UNBOUNDED if self.is_signed else (0, math.inf))


@dataclass(frozen=True)
class _Register:
    name: str
    serial: int = field(default_factory=lambda: next(_SERIALS))

    def __call__(self) -> int:
        raise AssertionError("only machine code knows this value")


def _age(atom: Atom) -> tuple[int, str]:
    """Sorts what changes least to the front, so that inner loops share the start of each sum."""
    if isinstance(atom.head, _Register):
        return atom.head.serial, ""
    inner = [part for dim in atom.arguments if isinstance(dim, Expr) for parts in dim.terms for part in parts]
    return max((_age(part)[0] for part in inner), default=0), str(atom)


@dataclass(frozen=True)
class Context:
    """The pointers that a kernel works with. One within another is given its `operands`, and does all its tasks."""

    scratch: str = "%scratch"
    memo: str = "%memo"
    operands: tuple[str, ...] | None = None


class Builder:
    def __init__(self, unit: VectorUnit) -> None:
        self.unit = unit
        self.lanes = unit.lanes
        self.context = Context()
        self.half_probe: str | None = None
        """Where set, the stack slot in which `codegen.overflow` gathers what it sees."""
        self._globals: dict[str, None] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._names = itertools.count()
        self._known: ChainMap[object, str] = ChainMap()

    def module(self, name: str) -> str:
        head = f"define void @{name}({PARAMETERS}) nounwind {{"
        return "\n".join([*self._globals, head, *self._entry, *self._lines, "ret void", "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self._names)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Emit an instruction that has no effects, unless its result is already at hand."""
        if instruction not in self._known:
            self._known[instruction] = self.emit(instruction)
        return self._known[instruction]

    def once(self, instruction: str) -> str:
        """Like `pure`, but at the start of the kernel."""
        everywhere = self._known.maps[-1]
        if ("entry", instruction) not in everywhere:
            everywhere["entry", instruction] = name = f"%v{next(self._names)}"
            self._entry.append(f"{name} = {instruction}")
        return everywhere["entry", instruction]

    def declare(self, text: str) -> None:
        self._globals[text] = None

    def call(self, result: str, function: str, *arguments: tuple[str, str]) -> str:
        """`arguments` are pairs of a type and a value."""
        self.declare(f"declare {result} @{function}({', '.join(type for type, _ in arguments)})")
        instruction = f"call {result} @{function}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self.emit(instruction)
        self.do(instruction)
        return ""

    def stack(self, type: str) -> str:
        name = f"%v{next(self._names)}"
        self._entry.append(f"{name} = alloca {type}, align 64")
        return name

    def argument(self, index: int) -> str:
        return self.once(f"load i64, ptr {self.once(f'getelementptr i64, ptr %arguments, i64 {index}')}")

    def integer(self, name: str, within: Bounds = _UNBOUNDED) -> Expr:
        """An i64 register, as a term for index arithmetic."""
        return dims.call(_Register(name), within=within)

    def hold(self, dim: Dim, within: Bounds | None = None) -> Dim:
        """Compute `dim` here, and let later arithmetic treat it as one term."""
        return dim if isinstance(dim, int) else self.integer(self.index(dim), within or dims.bounds(dim))

    def index(self, dim: Dim) -> str:
        """The i64 operand that holds `dim`."""
        if not isinstance(dim, Expr):
            return str(dim)
        if dim not in self._known:
            terms = [(sorted(atoms, key=_age), factor) for atoms, factor in dim.terms.items() if atoms]
            total = None
            for atoms, factor in sorted(terms, key=lambda term: [_age(atom) for atom in reversed(term[0])]):
                term = str(factor)
                for atom in atoms:
                    term = self._atom(atom) if term == "1" else self.pure(f"mul i64 {self._atom(atom)}, {term}")
                total = term if total is None else self.pure(f"add i64 {total}, {term}")
            assert total is not None
            self._known[dim] = self.pure(f"add i64 {total}, {dim.terms[()]}") if () in dim.terms else total
        return self._known[dim]

    def is_true(self, condition: Dim) -> str:
        return self.pure(f"icmp ne i64 {self.index(condition)}, 0")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom.head, _Register):
            return atom.head.name
        if isinstance(atom.head, Argument):
            return self.argument(atom.head.index)
        first, *rest = map(self.index, atom.arguments)
        match atom.name:
            case "floor" if all(dims.bounds(argument)[0] >= 0 for argument in atom.arguments):
                return self.pure(f"udiv i64 {first}, {rest[0]}")
            case "floor":
                # Divisors here are extents, so only the dividend can be negative: floor(a / b) = ~(~a / b).
                sign = self.pure(f"ashr i64 {first}, 63")
                quotient = self.pure(f"udiv i64 {self.pure(f'xor i64 {first}, {sign}')}, {rest[0]}")
                return self.pure(f"xor i64 {quotient}, {sign}")
            case "min" | "max":
                for other in rest:
                    keeps = self.pure(f"icmp {'slt' if atom.name == 'min' else 'sgt'} i64 {first}, {other}")
                    first = self.pure(f"select i1 {keeps}, i64 {first}, i64 {other}")
                return first
            case "is_non_negative" | "is_zero":
                holds = self.pure(f"icmp {'eq' if atom.name == 'is_zero' else 'sge'} i64 {first}, 0")
                return self.pure(f"zext i1 {holds} to i64")
        raise AssertionError(f"no code for {atom}")

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._names)}" for _ in range(count)]

    def _scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def when(self, condition: Dim) -> Iterator[None]:
        """The body runs if `condition` is not 0."""
        if not isinstance(condition, Expr):
            yield from [None] * bool(condition)
            return
        body, after = self._labels(2)
        self.do(f"br i1 {self.is_true(condition)}, label %{body}, label %{after}\n{body}:")
        yield from self._scope()
        self.do(f"br label %{after}\n{after}:")

    def loop(self, stop: Dim, start: Dim = 0) -> Iterator[Dim]:
        count = stop - start
        if isinstance(count, int) and count <= 1:
            yield from [start] * count
            return
        for _ in self.when(dims.at_least(count, 1)):
            slot, end = self.stack("i64"), self.index(stop)
            body, after = self._labels(2)
            self.do(f"store i64 {self.index(start)}, ptr {slot}\nbr label %{body}\n{body}:")
            position = self.emit(f"load i64, ptr {slot}")
            for _ in self._scope():
                low = dims.bounds(start)[0]
                yield self.integer(position, (low, max(low, dims.bounds(stop)[1] - 1)))
            following = self.emit(f"add nsw i64 {position}, 1")
            self.do(f"store i64 {following}, ptr {slot}")
            self.do(f"br i1 {self.emit(f'icmp ne i64 {following}, {end}')}, label %{body}, label %{after}\n{after}:")

    def repeat_while(self, condition: Callable[[], Dim]) -> Iterator[None]:
        test, body, after = self._labels(3)
        self.do(f"br label %{test}\n{test}:")
        for _ in self._scope():
            self.do(f"br i1 {self.is_true(condition())}, label %{body}, label %{after}\n{body}:")
            yield
        self.do(f"br label %{test}\n{after}:")

    def nest(self, ranges: Sequence[tuple[Dim, Dim]]) -> Iterator[tuple[Dim, ...]]:
        """Nested loops, one for each pair of start and stop."""
        if not ranges:
            yield ()
            return
        (start, stop), *inner = ranges
        for position in self.loop(stop, start):
            for rest in self.nest(inner):
                yield (position, *rest)

    def tasks(self, count: Dim) -> Iterator[Dim]:
        """The share of a step's `count` tasks that this call was given."""
        if self.context.operands is not None:
            yield from self.loop(count)
            return
        first, last = self.integer("%first", (0, math.inf)), self.integer("%last", (0, dims.bounds(count)[1]))
        yield from self.loop(last, first)

    def blocks(self, total: Dim, size: int) -> Iterator[tuple[Dim, Dim]]:
        """The start and length of each block: a loop over the whole ones, then the rest by itself."""
        whole = total // size
        for block in self.loop(whole):
            yield block * size, size
        rest = self.hold(total - whole * size, (0, size - 1))
        for _ in self.when(rest):
            yield whole * size, rest

    @contextlib.contextmanager
    def at_lanes(self, lanes: int) -> Iterator[None]:
        """New vectors have this many lanes. LLVM spreads a wide one over several registers."""
        outer, self.lanes = self.lanes, lanes
        yield
        self.lanes = outer

    def vectors(self, total: Dim, widest: int = 0) -> Iterator[tuple[Dim, Dim]]:
        """The start and length of each vector. They have up to `widest` lanes, which the body finds in `lanes`."""
        if widest <= self.lanes:
            yield from self.blocks(total, self.lanes)
            return
        for start, count in self.blocks(total, widest):
            if isinstance(count, int):
                with self.at_lanes(max(self.lanes, power_of_two_above(count))):
                    yield start, count
            else:
                yield from ((start + offset, size) for offset, size in self.blocks(count, self.lanes))


def power_of_two_above(count: int) -> int:
    """The least that is no smaller than `count`."""
    return 1 << (count - 1).bit_length()


def block_length(total: Dim, size: int, start: Dim) -> Dim:
    """Of the block that begins at `start`, a multiple of `size` below `total`. Constant wherever it can be."""
    if total == total // size * size:
        return size
    return total if isinstance(total, int) and total < size else dims.minimum(size, total - start)
