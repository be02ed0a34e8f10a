"""Turns integers that only a run can tell into named dimensions, for an importer that needs them as sizes.

A converter asks for the `size` of a scalar, uses that dimension as it would any other, and need not think of where it
is defined: the importer passes each result through `defined`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.errors import Origin
from dunnock.ir.graph import ancestry
from dunnock.ir.types import INT64, Array
from dunnock.ir.values import Pointwise, Value, apply, as_value, cast
from dunnock.ops.canonical import Canonical
from dunnock.ops.constant_folding import MOST_SYMBOLIC_ELEMENTS
from dunnock.ops.control import DataSize, WithSizes, sizes_named
from dunnock.ops.intervals import Interval, Intervals
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Movement, narrow, reshape

Integer: TypeAlias = "Dim | Value"
"""An extent, or where only a run can tell it, an int64 scalar."""

_DEEPEST_ARITHMETIC = 32
_LARGEST_INFERRED_BOUND = 1 << 20
"""A limit above this is there to be generous, and memory that was planned for it would never be used."""


def scalar(number: Integer) -> Value:
    return as_value(number, INT64)


def _is_small_integer(value: Value) -> bool:
    size = value.type.size
    return value.dtype.kind in "iub" and isinstance(size, int) and size <= MOST_SYMBOLIC_ELEMENTS


@dataclass(frozen=True)
class DataSizes:
    """`known` gives the elements of a value where it can, as a `ConstantFolder` does. Copies share their tables."""

    known: Callable[[Value], Array | None]
    origin: Origin | None = None
    """The node that is being converted."""
    definitions: dict[str, Value] = field(default_factory=dict)
    _sizes: dict[Value, Dim] = field(default_factory=dict)
    _stems: Counter[str] = field(default_factory=Counter)
    _defined_behind: dict[Value, frozenset[str]] = field(default_factory=dict)
    _lacking: dict[Value, frozenset[str]] = field(default_factory=dict)
    _canonical: Canonical = field(default_factory=Canonical)
    _intervals: Intervals = field(default_factory=Intervals)

    def at(self, origin: Origin) -> DataSizes:
        return replace(self, origin=origin)

    def nested(self, known: Callable[[Value], Array | None]) -> DataSizes:
        """For a part that may not run, such as a branch. The sizes that it names are not used outside it."""
        return replace(self, known=known, definitions=dict(self.definitions), _sizes=dict(self._sizes))

    def interval(self, number: Integer) -> Interval:
        return self._intervals(number) if isinstance(number, Value) else Interval(number, number)

    def bound(self, number: Integer) -> Dim | None:
        """The most that `number` can be, if that is known and small enough to plan for."""
        high = self.interval(number).high
        return None if high is None or dims.bounds(high)[0] > _LARGEST_INFERRED_BOUND else dims.maximum(high, 0)

    def is_within(self, number: Integer, extent: Dim) -> bool:
        """Whether `number` is sure to be from 0 to `extent`."""
        interval = self.interval(number)
        high = interval.high
        while high is not None and dims.at_least(extent, high) != 1:
            high = self.bound_of_size(high)
        return high is not None and interval.starts_from(0)

    def bound_of_size(self, extent: Dim) -> Dim | None:
        """The bound of an extent that is just one of these sizes."""
        definition = self.definitions.get(dims.symbol_name(extent) or "")
        return definition.op.bound if definition is not None and isinstance(definition.op, DataSize) else None

    def size(self, number: Integer, bound: Dim | None = None) -> Dim:
        """`number` as an extent. A run in which it is negative or above `bound` fails, and names this node."""
        if not isinstance(number, Value):
            return number
        count = cast(reshape(number, ()), INT64)
        if (data := self.known(count)) is not None:
            return data.item()  # type: ignore[no-any-return]
        if (key := self._canonical(count)) not in self._sizes:
            bounds = [each for each in (bound, self.bound(count)) if each is not None]
            self._sizes[key] = self._define(count, dims.minimum(*bounds) if bounds else None)
        return self._sizes[key]

    def truncate(self, count: Value, *padded: tuple[Value, int]) -> list[Value]:
        """For results whose size depends on values: the first `count` positions of each tensor, along its axis."""
        first, first_axis = padded[0]
        size = self.size(count, first.shape[first_axis])
        return [narrow(tensor, axis, 0, size) for tensor, axis in padded]

    def at_least_zero(self, number: Integer, bound: Dim | None = None) -> Dim:
        """The size of `number`, or 0 where that is negative."""
        if not isinstance(number, Value):
            return dims.maximum(number, 0)
        return self.size(number if self.interval(number).starts_from(0) else apply("maximum", number, 0), bound)

    def _define(self, count: Value, bound: Dim | None) -> Dim:
        stem = "size" if self.origin is None else f"size({self.origin.name})"
        self._stems[stem] += 1
        name = stem if self._stems[stem] == 1 else f"{stem}#{self._stems[stem]}"
        op = DataSize(name, bound)
        self.definitions[name] = op(self.defined(count, self.named_in([] if bound is None else [bound])))
        self.definitions[name].origins = () if self.origin is None else (self.origin,)
        return dims.symbol(name)

    def named_in(self, shape: Iterable[Dim]) -> set[str]:
        """The sizes that data decides, of those that these extents mention."""
        return {name for extent in shape for name in dims.names_in(extent) if name in self.definitions}

    def defined(self, value: Value, also: Iterable[str] = ()) -> Value:
        """`value`, with the definition of every size that it or its ancestors mention among its ancestors."""
        if not self.definitions:
            return value
        for node in ancestry([value], stop=self._lacking):
            behind = frozenset[str]().union(*(self._defined_behind[source] for source in node.inputs))
            self._defined_behind[node] = behind | {node.op.name} if isinstance(node.op, DataSize) else behind
            wanted = (self.definitions.keys() & sizes_named(node)).union(*map(self._lacking.__getitem__, node.inputs))
            self._lacking[node] = frozenset(wanted - self._defined_behind[node])
        lacking = sorted(self._lacking[value].union(also) - self._defined_behind[value])
        return WithSizes()(value, *(self.definitions[name] for name in lacking)) if lacking else value

    def integers(self, value: Value) -> list[Integer]:
        """The elements of an integer tensor of fixed size. Only those that are not known are left to a run."""
        elements = self._elements(value, value.depth - _DEEPEST_ARITHMETIC, {}).ravel().tolist()
        return [cast(each, INT64) if isinstance(each, Value) else each for each in elements]

    def _elements(self, node: Value, shallowest: int, found: dict[Value, Array]) -> Array:
        """An array of extents and scalar values. It follows shape arithmetic back, element by element."""
        if node in found:
            return found[node]
        if (data := self.known(node)) is not None:
            return data.astype(object)
        op, elements = node.op, list[Any]()
        is_arithmetic = node.depth > shallowest and all(map(_is_small_integer, (node, *node.inputs)))
        if is_arithmetic and isinstance(op, Pointwise):
            operands = np.broadcast(*(self._elements(source, shallowest, found) for source in node.inputs))
            elements += (op(*map(as_value, row, (x.dtype for x in node.inputs))) for row in operands)
        elif is_arithmetic and (moved := self._moved(node, shallowest, found)) is not None:
            elements += np.asarray(moved, object).flat
        else:
            count = dims.Sizes({})(node.type.size)
            elements += (reshape(narrow(reshape(node, [count]), 0, place, 1), ()) for place in range(count))
        found[node] = np.array(list(map(self._settled, elements)), object).reshape(dims.Sizes({}).shape(node.shape))
        return found[node]

    def _moved(self, node: Value, shallowest: int, found: dict[Value, Array]) -> Array | None:
        """The elements of a node that only moves its inputs', where it is known which go where."""
        op = node.op
        if isinstance(op, Movement) and not sizes_named(node):
            return op.evaluate(*(self._elements(source, shallowest, found) for source in node.inputs))
        if isinstance(op, Take) and (indices := self.known(node.inputs[1])) is not None and indices.dtype != object:
            return op.evaluate(self._elements(node.inputs[0], shallowest, found), indices)
        return None

    def _settled(self, element: Integer) -> Integer:
        """As an extent, if it is known or has been given a name."""
        if not isinstance(element, Value):
            return element
        if (data := self.known(element)) is not None:
            return data.item()  # type: ignore[no-any-return]
        return self._sizes.get(self._canonical(cast(element, INT64)), element)
