"""Symbolic extents as arithmetic on the shapes of the inputs, and on the counts that data decides."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Atom, Expr
from dunnock.ir.errors import error
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT32, FLOAT64, INT64, DType
from dunnock.ir.values import Elementwise, Extents, Value, apply, cast, constant, where
from dunnock.ops.control import DataSize, WithSizes
from dunnock.ops.primitives.movement import Concat, reshape
from dunnock.passes.data_sizes import definitions_of


def _broadcast(a: Value, b: Value) -> Value:
    return where(apply("equal", a, 1), b, a)


def _ratio(new: Value, old: Value) -> Value:
    return where(apply("equal", old, 0), 1, new / old)


def _range_length(start: Value, limit: Value, delta: Value) -> Value:
    return apply("maximum", where(apply("equal", delta, 0), 0, apply("ceil", (limit - start) / delta)), 0)


_FUNCTIONS: dict[str, tuple[DType, Callable[..., Value]]] = {
    "min": (INT64, lambda *numbers: functools.reduce(Elementwise("minimum"), numbers)),
    "max": (INT64, lambda *numbers: functools.reduce(Elementwise("maximum"), numbers)),
    "broadcast": (INT64, lambda *numbers: functools.reduce(_broadcast, numbers)),
    "is_zero": (INT64, lambda number: apply("equal", number, 0)),
    "is_non_negative": (INT64, lambda number: apply("less_equal", 0, number)),
    "scaled": (FLOAT32, lambda extent, factor: extent * factor),
    "ratio": (FLOAT32, _ratio),
    "range_length": (FLOAT64, _range_length),
}
"""Each function that is given to `dims.call`, by name, with the type that it works in."""
_TRUNCATED = ("scaled", "range_length")


class SizeWriter:
    """The rule for `Extents`, and for the nodes that define sizes. It works in tensors of one element."""

    integer: ClassVar[DType]
    """The type of a format's shapes."""

    def __init__(self, graph: Graph) -> None:
        self._definitions = definitions_of(graph)
        self._places: dict[str, tuple[Value, int]] = {}
        for value in graph.inputs.values():
            for axis, extent in enumerate(value.shape):
                if (name := dims.symbol_name(extent)) is not None:
                    self._places.setdefault(name, (value, axis))
        self._atoms: dict[Atom, Value] = {}

    def _extent(self, value: Value, axis: int) -> Value:
        raise NotImplementedError

    def _truncated(self, x: Value) -> Value:
        raise NotImplementedError

    def _floor_quotient(self, dividend: Value, divisor: Value, *, may_be_negative: bool) -> Value:
        raise NotImplementedError

    def __call__(self, node: Value) -> Value | None:
        if isinstance(node.op, DataSize | WithSizes):
            return cast(reshape(node.inputs[0], node.shape), node.dtype)
        if not isinstance(node.op, Extents):
            return None
        parts: list[Value] = []
        for is_symbolic, run in itertools.groupby(node.op.values, lambda number: isinstance(number, Expr)):
            if is_symbolic:
                parts.extend(self._number(number, node.dtype) for number in run)
            else:
                parts.append(constant(np.array(list(run)).astype(node.dtype)))
        return reshape(parts[0] if len(parts) == 1 else Concat(0)(*parts), node.shape)

    def _number(self, number: Any, dtype: DType) -> Value:
        if not isinstance(number, Expr):
            return constant(np.array([number]).astype(dtype))
        # Sorted, because a polynomial's own order follows memory addresses, and equal models should give equal files.
        terms = [(sorted(atoms, key=str), factor) for atoms, factor in number.terms.items()]
        terms.sort(key=lambda term: (not term[0], str(list(map(str, term[0])))))
        if len(terms) == 1 and len(terms[0][0]) == terms[0][1] == 1:
            return cast(self._atom(terms[0][0][0]), dtype)  # Only a lone atom may be a float.
        products = []
        for atoms, factor in terms:
            factors = [cast(self._atom(atom), self.integer) for atom in atoms]
            factors += [constant([factor], self.integer)] if factor != 1 or not atoms else []
            products.append(functools.reduce(Elementwise("multiply"), factors))
        return cast(functools.reduce(Elementwise("add"), products), dtype)

    def _atom(self, atom: Atom) -> Value:
        if atom not in self._atoms:
            self._atoms[atom] = self._compute(atom)
        return self._atoms[atom]

    def _compute(self, atom: Atom) -> Value:
        head: Any = atom.head
        if isinstance(head, str):
            if head in self._places:
                return self._extent(*self._places[head])
            if head in self._definitions:
                return self._data_size(self._definitions[head])
        elif hasattr(head, "op"):  # An element-wise operator that waits for the sizes.
            return head.op(*map(self._number, atom.arguments, head.dtypes))  # type: ignore[no-any-return]
        elif atom.name == "floor":
            return self._floor(*atom.arguments)
        elif atom.name in _FUNCTIONS:
            dtype, function = _FUNCTIONS[atom.name]
            result = function(*(self._number(x, self.integer if dtype == INT64 else dtype) for x in atom.arguments))
            return self._truncated(result) if atom.name in _TRUNCATED else result
        raise error(
            f"it cannot be saved, because the format cannot compute the size {atom}", "fix the model's input shapes"
        )

    def _data_size(self, definition: Value) -> Value:
        """A file has no way to state a bound but to clip to it, from which an importer can work it out again."""
        assert isinstance(definition.op, DataSize)
        count, bound = cast(reshape(definition.inputs[0], (1,)), self.integer), definition.op.bound
        return (
            count if bound is None else apply("minimum", apply("maximum", count, 0), self._number(bound, self.integer))
        )

    def _floor(self, a: dims.Dim, b: dims.Dim) -> Value:
        """Other runtimes fail for a divisor of 0, where ours gives 0."""
        dividend, divisor = self._number(a, self.integer), self._number(b, self.integer)
        (least, _), (low, high) = dims.bounds(a), dims.bounds(b)
        if low <= 0 <= high:
            is_zero = apply("equal", divisor, 0)
            dividend, divisor = where(is_zero, 0, dividend), where(is_zero, 1, divisor)
        return self._floor_quotient(dividend, divisor, may_be_negative=least < 0 or low < 0)
