"""Checks a caller's arrays and shapes against a graph, and finds the value of each named dimension."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dunnock.ir import dims
from dunnock.ir.deferred import Deferred
from dunnock.ir.dims import Dim, Expr, Sizes
from dunnock.ir.errors import DunnockError, Problem, error, located, quoted, raise_any
from dunnock.ir.limits import check_shape
from dunnock.ir.types import BOOL, TEXT, Array, DType, TensorType, is_numpy_type

if TYPE_CHECKING:
    from dunnock.ir.values import Value

ShapesByName: TypeAlias = Mapping[str, Sequence[int]]


class Requirements:
    """The rules about sizes that nodes could not check while they were symbolic. Holds no weights."""

    def __init__(self, nodes: Sequence[Value]) -> None:
        self._shapes = {node.shape: node.origin for node in reversed(nodes) if not dims.is_static(node.shape)}
        # Layers repeat a few conditions many times. The first node that has one speaks for all.
        rules = {
            condition: (node.op, tuple(source.type for source in node.inputs), node.origin)
            for node in reversed(nodes)
            for condition in node.requirements
        }
        self._rules = {condition: Deferred(rules[condition]) for node in nodes for condition in node.requirements}

    @property
    def conditions(self) -> list[Expr]:
        return list(self._rules)

    def subset(self, *, without: Set[str], naming: str | None = None) -> Requirements:
        """Those that mention none of the dimensions `without`, and that do mention `naming`."""

        def belongs(extents: Iterable[Dim]) -> bool:
            names = frozenset().union(*map(dims.names_in, extents))
            return names.isdisjoint(without) and (naming is None or naming in names)

        chosen = Requirements([])
        chosen._shapes = {shape: origin for shape, origin in self._shapes.items() if belongs(shape)}
        chosen._rules = {condition: rule for condition, rule in self._rules.items() if belongs([condition])}
        return chosen

    def check(self, sizes: Sizes) -> Sizes:
        """A rule that fails is worded by running its node's shape rule again, on the numbers."""
        for condition, rule in self._rules.items():
            if not sizes(condition):
                from dunnock.ir.rules import Checker

                op, types, origin = rule.get()
                try:
                    bind = partial(dims.substitute, sizes=sizes.symbols)
                    dims.map_dims(op, bind).infer(Checker(), *dims.map_dims(types, bind))
                except DunnockError as failure:
                    raise located(failure, origin) from None
                raise error(f"it cannot work where {sizes.symbols}", "give inputs of other sizes", origin)
        for shape, origin in self._shapes.items():
            try:
                check_shape(sizes.shape(shape))
            except DunnockError as failure:
                raise located(failure, origin) from None
        return sizes


def check_is_mapping(given: object, names: Iterable[str]) -> None:
    if not isinstance(given, dict | Mapping):
        raise error(
            f"the inputs must be a dict of arrays by name, but are a {type(given).__name__}",
            f"pass a dict with the keys {quoted(names)}",
        )


def for_caller(array: Array) -> Array:
    """Text leaves as an array of `str` objects, as other runtimes give it."""
    return array.astype(object) if array.dtype == TEXT else array


def _has_type(array: Any, dtype: DType) -> bool:
    if dtype == TEXT:
        return array.dtype.kind in "TU" or (array.dtype == object and all(isinstance(x, str) for x in array.flat))
    return bool(array.dtype == dtype or (array.dtype.kind in "fiu" and array.dtype.newbyteorder("=") == dtype))


def _truths(flags: Array) -> Array:
    """Any byte but 0 is true, and kernels are promised 1."""
    return np.asarray(flags.view(np.uint8) != 0) if flags.view(np.uint8).max(initial=0) > 1 else flags


def _in_python(dtype: DType) -> str:
    return "str" if dtype == TEXT else f"{'np' if is_numpy_type(dtype) else 'ml_dtypes'}.{dtype}"


class Signature:
    """The types of a model's inputs, and the sizes that its file gives to dynamic dimensions."""

    def __init__(self, inputs: dict[str, TensorType], default_sizes: Mapping[str, int] | None = None) -> None:
        self.inputs = inputs
        self._default_sizes = dict(default_sizes or {})

    @property
    def names(self) -> list[str]:
        """Of the dynamic dimensions, in the order in which they first appear."""
        names = (dims.symbol_name(extent) for type in self.inputs.values() for extent in type.shape)
        return [name for name in dict.fromkeys(names) if name is not None]

    def arrays(self, given: Mapping[str, Any]) -> list[Array]:
        """The inputs in order, as kernels can read them. Their shapes are left for `sizes` to check."""
        check_is_mapping(given, self.inputs)
        arrays = []
        for name, expected in self.inputs.items():
            array = given.get(name)
            if isinstance(array, np.ndarray) and array.dtype == expected.dtype:
                flags = array.flags
                if flags.c_contiguous and flags.aligned:
                    arrays.append(_truths(array) if array.dtype.kind == "b" else array)
        if len(arrays) == len(given) == len(self.inputs):
            return arrays
        raise_any(self._problems(given))
        arrays = [np.require(given[name], expected.dtype, ["C", "A"]) for name, expected in self.inputs.items()]
        return [_truths(array) if array.dtype == BOOL else array for array in arrays]

    def sizes(self, shapes: Mapping[str, Sequence[int]]) -> Sizes:
        symbols: dict[str, tuple[int, str]] = {}
        raise_any([problem for name in self.inputs if (problem := self._match(name, shapes[name], symbols))])
        return Sizes({symbol: size for symbol, (size, _) in symbols.items()})

    def declared_sizes(self, shapes: ShapesByName | None) -> Sizes:
        """Every dimension: from `shapes`, or from the file."""
        known = self._default_sizes | self.check_shapes(shapes)
        raise_any(self._unsized(name) for name, type in self.inputs.items() if not _names(type) <= known.keys())
        return self.sizes({name: Sizes(known).shape(type.shape) for name, type in self.inputs.items()})

    def check_shapes(self, shapes: ShapesByName | None) -> dict[str, int]:
        """The dimensions that `shapes` gives a size."""
        try:
            given = {
                name: tuple(map(operator.index, shape)) for name, shape in ({} if shapes is None else shapes).items()
            }
        except (AttributeError, TypeError):
            raise error(
                f"shapes must map input names to tuples of integers, but is {shapes!r}",
                "write it as shapes={'image': (1, 3, 224, 224)}",
            ) from None
        symbols: dict[str, tuple[int, str]] = {}
        raise_any([problem for name in given if (problem := self._match(name, given[name], symbols))])
        return {symbol: size for symbol, (size, _) in symbols.items()}

    def _problems(self, given: Mapping[str, Any]) -> list[Problem]:
        problems = [self._unknown(name) for name in given if name not in self.inputs]
        symbols: dict[str, tuple[int, str]] = {}
        for name, expected in self.inputs.items():
            array = given.get(name)
            if name not in given:
                problems.append(Problem(cause=f"input {name!r} is missing", remedy=f"pass it, as {expected}"))
            elif not isinstance(array, np.ndarray | np.generic):
                cause = f"input {name!r} must be a NumPy array of {expected}, but is a {type(array).__name__}"
                remedy = f"convert it with np.asarray(..., {_in_python(expected.dtype)})"
                problems.append(Problem(cause=cause, remedy=remedy))
            else:
                if not _has_type(array, expected.dtype):
                    cause = f"input {name!r} must be {expected.dtype}, but is {array.dtype}"
                    problems.append(
                        Problem(cause=cause, remedy=f"convert it with .astype({_in_python(expected.dtype)})")
                    )
                problems.extend(filter(None, [self._match(name, array.shape, symbols)]))
        return problems

    def _match(self, name: str, shape: Sequence[int], symbols: dict[str, tuple[int, str]]) -> Problem | None:
        """Record in `symbols` the size of each named dimension, and the input that first gave it."""
        if name not in self.inputs:
            return self._unknown(name)
        expected = self.inputs[name].shape

        def wrong(remedy: str, conflict: str = "") -> Problem:
            cause = f"input {name!r} must have the shape {list(expected)}, but has {list(shape)}{conflict}"
            return Problem(cause=cause, remedy=remedy)

        if len(shape) != len(expected):
            return wrong(f"give it {len(expected)} axes, not {len(shape)}")
        for axis, (size, extent) in enumerate(zip(shape, expected)):
            if (symbol := dims.symbol_name(extent)) is None:
                # A formula, as in a label's shape, follows from the inputs before it.
                extent = Sizes({known: number for known, (number, _) in symbols.items()})(extent)
                if size != extent:
                    return wrong(f"make axis {axis} of size {extent}, not {size}")
            elif not 0 <= size <= dims.LARGEST_SYMBOL:
                return wrong(f"keep {symbol!r} from 0 to {dims.LARGEST_SYMBOL}")
            elif (known := symbols.setdefault(symbol, (size, name)))[0] != size:
                conflict = f", while {symbol!r} is {known[0]} in input {known[1]!r}"
                return wrong(f"give {symbol!r} the same size everywhere", conflict)
        return None

    def _unknown(self, name: str) -> Problem:
        return Problem(cause=f"the model has no input {name!r}", remedy=f"use its own names: {quoted(self.inputs)}")

    def _unsized(self, name: str) -> Problem:
        shape = self.inputs[name].shape
        example = tuple(extent if isinstance(extent, int) else 1 for extent in shape)
        return Problem(
            cause=f"input {name!r} has the dynamic shape {list(shape)}, and no size was given for it",
            remedy=f"compile with shapes={ {name: example} }, or pass --shape {name}={','.join(map(str, example))}",
        )


def _names(type: TensorType) -> set[str]:
    return {name for extent in type.shape if (name := dims.symbol_name(extent)) is not None}
