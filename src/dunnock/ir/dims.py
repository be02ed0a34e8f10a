"""Symbolic extents: integer polynomials over input dimensions and functions of them.

Every simplification here is exact, so an expression holds for all sizes and needs no recompiling.
A condition is an extent too: 1 where it holds and 0 where it does not.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

LARGEST_SYMBOL = 2**31 - 1
"""Inputs are held to this, so that a slice "to INT_MAX" is known to mean "to the end"."""

T = TypeVar("T")
Bounds: TypeAlias = tuple[float, float]
Monomial: TypeAlias = "tuple[Atom, ...]"
Dim: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Dim, ...]"


class Atom:
    """A named dimension (`head` is a str) or a function of extents. Interned, so identity is equality."""

    __slots__ = ("__weakref__", "arguments", "bounds", "head", "names")
    head: str | Callable[..., Any]
    arguments: tuple[Dim, ...]
    bounds: Bounds
    names: frozenset[str]
    """Of the named dimensions that it depends on."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _atom, (self.head, self.arguments, self.bounds)

    @property
    def name(self) -> str:
        return self.head if isinstance(self.head, str) else getattr(self.head, "__name__", str(self.head)).lstrip("_")

    def __str__(self) -> str:
        return self.name if isinstance(self.head, str) else f"{self.name}({', '.join(map(str, self.arguments))})"


_ATOMS: weakref.WeakValueDictionary[object, Atom] = weakref.WeakValueDictionary()


def _atom(head: str | Callable[..., Any], arguments: tuple[Dim, ...], bounds: Bounds) -> Atom:
    fresh = Atom()
    fresh.head, fresh.arguments, fresh.bounds = head, arguments, bounds
    fresh.names = frozenset([head] if isinstance(head, str) else []).union(*map(names_in, arguments))
    commutative = head in (min, max, _broadcast)
    return _ATOMS.setdefault((head, frozenset(arguments) if commutative else arguments), fresh)


class Expr:
    """An extent that depends on the inputs. `==` compares the forms; `equal` compares the values."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _polynomial, (list(self.terms.items()),)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is not known until the input shapes are")

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):
            terms = self.terms | {(): self.terms.get((), 0) + int(other)}
            return Expr({atoms: factor for atoms, factor in terms.items() if factor}) if other else self
        return _polynomial([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):
            return Expr({atoms: factor * int(other) for atoms, factor in self.terms.items()}) if other else 0
        return _polynomial((a + b, x * y) for a, x in self.terms.items() for b, y in _terms(other).items())

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_div(other, self)

    def __repr__(self) -> str:
        texts = [
            "*".join(([str(factor)] if factor != 1 or not atoms else []) + sorted(map(str, atoms)))
            for atoms, factor in self.terms.items()
        ]
        return " + ".join(sorted(texts, reverse=True)).replace("+ -", "- ")


def _terms(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)}


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = defaultdict(int)
    for atoms, factor in terms:
        sums[tuple(sorted(atoms, key=id))] += factor
    kept = {atoms: factor for atoms, factor in sums.items() if factor}
    return Expr(kept) if any(kept) else kept.get((), 0)


def _lone_atom(dim: Dim) -> Atom | None:
    match list(_terms(dim).items()):
        case [((atom,), 1)]:
            return atom
    return None


def _arguments_of(head: Callable[..., Any], dim: Dim) -> tuple[Dim, ...]:
    """The arguments of `dim` if it is a call of `head`; otherwise `dim` alone."""
    atom = _lone_atom(dim)
    return atom.arguments if atom is not None and atom.head is head else (dim,)


def symbol(name: str) -> Expr:
    return Expr({(_atom(name, (), (0, LARGEST_SYMBOL)),): 1})


def symbol_name(dim: Dim) -> str | None:
    atom = _lone_atom(dim)
    return atom.head if atom is not None and isinstance(atom.head, str) else None


def call(function: Callable[..., Any], *arguments: Dim, within: Bounds = (-math.inf, math.inf)) -> Expr:
    """An extent that `function` computes once its arguments are known."""
    return Expr({(_atom(function, arguments, within),): 1})


def bounds(dim: Dim) -> Bounds:
    """The least and the most that `dim` can be. Safe rather than tight."""
    if not isinstance(dim, Expr):
        return dim, dim
    low: float = 0
    high: float = 0
    for atoms, factor in dim.terms.items():
        term: Bounds = (factor, factor)
        for atom in atoms:
            corners = [a * b if a and b else 0 for a in term for b in atom.bounds]
            term = (min(corners), max(corners))
        low, high = low + term[0], high + term[1]
    return low, high


def _floor(a: int, b: int) -> int:
    return a // b if b else 0


def floor_div(a: Dim, b: Dim) -> Dim:
    """`a // b`. Dividing by zero gives 0; the operator that divides has a requirement to report it."""
    if not isinstance(b, Expr):
        if not isinstance(a, Expr):
            return _floor(a, b)
        if b:
            return _floor_by_constant(a, b) if b > 0 else _floor_by_constant(-a, -b)
    elif (quotient := _exact_quotient(a, b)) is not None:
        return quotient
    if bounds(a)[0] >= 0 and bounds(b)[0] >= 0:
        return call(_floor, a, b, within=(0, bounds(a)[1]))
    return call(_floor, a, b)


def _floor_by_constant(a: Dim, divisor: int) -> Dim:
    whole = _polynomial((atoms, factor // divisor) for atoms, factor in _terms(a).items())
    rest = a - whole * divisor
    if not isinstance(rest, Expr):
        return whole
    common = math.gcd(divisor, *(factor for atoms, factor in rest.terms.items() if atoms))
    if common > 1:
        return whole + floor_div(_polynomial((m, f // common) for m, f in rest.terms.items()), divisor // common)
    constant = rest.terms.get((), 0)
    match _arguments_of(_floor, rest - constant):
        case (inner, int(first)) if first > 0:
            return whole + floor_div(inner + constant * first, first * divisor)
    low, high = (edge if math.isinf(edge) else edge // divisor for edge in bounds(rest))
    return whole + (int(low) if low == high else call(_floor, rest, divisor, within=(low, high)))


def _exact_quotient(a: Dim, b: Expr) -> Dim | None:
    """The polynomial `q` with `q * b == a`, found by long division, if there is one."""

    def leading(dim: Dim) -> tuple[Monomial, int]:
        return max(_terms(dim).items(), key=lambda term: (len(term[0]), [id(atom) for atom in term[0]]))

    atoms, factor = leading(b)
    quotient: Dim = 0
    while a != 0:
        top, top_factor = leading(a)
        left = list(top)
        for atom in atoms:
            if atom not in left:
                return None
            left.remove(atom)
        if top_factor % factor:
            return None
        term = _polynomial([(tuple(left), top_factor // factor)])
        quotient, a = quotient + term, a - term * b
    return quotient


def ceil_div(a: Dim, b: Dim) -> Dim:
    return floor_div(a + b - 1, b)


def round_up(a: Dim, multiple: int) -> Dim:
    return ceil_div(a, multiple) * multiple


def _extreme(pick: Callable[..., Any], sign: int, dims: tuple[Dim, ...]) -> Dim:
    if is_static(dims):
        return int(pick(dims))
    kept: list[Dim] = []
    for dim in (argument for given in dims for argument in _arguments_of(pick, given)):
        if not any(bounds((other - dim) * sign)[0] >= 0 for other in kept):
            kept = [other for other in kept if bounds((dim - other) * sign)[0] < 0] + [dim]
    if len(kept) == 1:
        return kept[0]
    lows, highs = zip(*map(bounds, kept))
    return call(pick, *kept, within=(pick(lows), pick(highs)))


def minimum(*dims: Dim) -> Dim:
    return _extreme(min, -1, dims)


def maximum(*dims: Dim) -> Dim:
    return _extreme(max, 1, dims)


def _is_non_negative(a: int) -> int:
    return int(a >= 0)


def _is_zero(a: int) -> int:
    return int(a == 0)


def at_least(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    return 1 if low >= 0 else 0 if high < 0 else call(_is_non_negative, a - b, within=(0, 1))


def equal(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    return 1 if low == high == 0 else 0 if low > 0 or high < 0 else call(_is_zero, a - b, within=(0, 1))


def select(condition: Dim, chosen: Dim, otherwise: Dim) -> Dim:
    return otherwise + condition * (chosen - otherwise)


def _broadcast(*extents: int) -> int:
    return next((extent for extent in extents if extent != 1), 1)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The extent that two compatible extents broadcast to."""
    if a == b or b == 1 or (isinstance(a, int) and a != 1):
        return a
    if a == 1 or isinstance(b, int):
        return b
    members = list(dict.fromkeys([*_arguments_of(_broadcast, a), *_arguments_of(_broadcast, b)]))
    # A prefix of a table, min(n, 512), can only broadcast against n to n.
    members = [member for member in members if not _is_capped(member, members)]
    return members[0] if len(members) == 1 else call(_broadcast, *members, within=(0, max(bounds(a)[1], bounds(b)[1])))


def _is_capped(dim: Dim, others: list[Dim]) -> bool:
    match _arguments_of(min, dim):
        case (int(cap), other) | (other, int(cap)):
            return cap >= 1 and other in others
    return False


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def is_static(dims: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Expr) for dim in dims)


def names_in(dim: Dim) -> frozenset[str]:
    if not isinstance(dim, Expr):
        return frozenset()
    return frozenset().union(*(atom.names for atoms in dim.terms for atom in atoms))


def map_dims(subject: T, change: Callable[[Expr], Dim]) -> T:
    """Rebuild nested tuples, dataclasses and subgraphs, with `change` applied to each symbolic extent."""
    result: Any = subject
    if isinstance(subject, Expr):
        result = change(subject)
    elif isinstance(subject, tuple):
        result = tuple(map_dims(item, change) for item in subject)
    elif hasattr(subject, "map_dims"):
        result = subject.map_dims(change)
    elif dataclasses.is_dataclass(subject) and not isinstance(subject, type):
        fields = {field.name: map_dims(getattr(subject, field.name), change) for field in dataclasses.fields(subject)}
        result = dataclasses.replace(subject, **fields) if fields else subject
    return result  # type: ignore[no-any-return]


BUILT_IN: dict[object, Callable[..., Dim]] = {
    _floor: floor_div,
    min: minimum,
    max: maximum,
    _is_non_negative: lambda a: at_least(a, 0),
    _is_zero: lambda a: equal(a, 0),
    _broadcast: lambda *extents: functools.reduce(broadcast, extents),
}
"""The functions that this algebra knows, each with what builds and simplifies a call. Generated code has them too."""


def substitute(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """`dim`, with some of its named dimensions replaced, and simplified again."""

    def value(atom: Atom) -> Dim:
        if isinstance(atom.head, str):
            return sizes.get(atom.head, Expr({(atom,): 1}))
        arguments = [substitute(argument, sizes) for argument in atom.arguments]
        if atom.head in BUILT_IN:
            return BUILT_IN[atom.head](*arguments)
        return atom.head(*arguments) if is_static(arguments) else call(atom.head, *arguments, within=atom.bounds)

    if not isinstance(dim, Expr):
        return dim
    return sum(product(map(value, atoms)) * factor for atoms, factor in dim.terms.items())


class Sizes:
    """A value for each named dimension. Calling it evaluates an extent."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self.symbols = symbols
        self._atoms: dict[Atom, int] = {}
        self._exprs: dict[Expr, int] = {}

    def __call__(self, dim: Dim) -> int:
        if not isinstance(dim, Expr):
            return dim
        if (size := self._exprs.get(dim)) is None:
            size = 0
            for atoms, term in dim.terms.items():
                for atom in atoms:
                    term *= self.of_atom(atom)
                size += term
            self._exprs[dim] = size
        return size

    def shape(self, dims: Iterable[Dim]) -> tuple[int, ...]:
        return tuple(map(self, dims))

    def bind(self, subject: T) -> T:
        return map_dims(subject, self)

    def of_atom(self, atom: Atom) -> int:
        if atom not in self._atoms:
            head = atom.head
            self._atoms[atom] = self.symbols[head] if isinstance(head, str) else head(*map(self, atom.arguments))
        return self._atoms[atom]
