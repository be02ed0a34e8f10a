"""Constant folding: a node's value before a run, as numbers or as expressions over the input shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Expr
from dunnock.ir.graph import ancestry
from dunnock.ir.limits import MOST_FOLDED_BYTES, MOST_FOLDED_FLOPS
from dunnock.ir.types import Array, DType, kind_of
from dunnock.ir.values import (
    Cast,
    Composite,
    Constant,
    Elementwise,
    Extents,
    Pointwise,
    Primitive,
    Value,
    constant,
    extents,
)
from dunnock.ops.control import WithSizes
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Movement
from dunnock.ops.primitives.reduction import Reduce, identity_of

MOST_SYMBOLIC_ELEMENTS = 64

_EXACT_FOR_INTEGERS: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "maximum": dims.maximum,
    "minimum": dims.minimum,
    "equal": dims.equal,
    "less": lambda a, b: dims.at_least(b, a + 1),
    "less_equal": lambda a, b: dims.at_least(b, a),
    "where": dims.select,
}


@dataclass(frozen=True)
class _Deferred:
    """A scalar operation that waits for the sizes, and then has its NumPy meaning."""

    op: Pointwise
    dtypes: tuple[DType, ...]

    def __call__(self, *numbers: Any) -> Any:
        result = self.op.evaluate(*(np.asarray(n).astype(dtype) for n, dtype in zip(numbers, self.dtypes))).item()
        return int(result) if isinstance(result, bool) else result

    def __str__(self) -> str:
        return self.op.function if isinstance(self.op, Elementwise) else "cast"

    def symbolic(self, *operands: Any) -> Any:
        if dims.is_static(operands):
            return self(*operands)
        if all(map(_holds_extents, self.dtypes)):
            match self.op:
                case Cast(dtype) if _holds_extents(dtype) and dtype.kind != "b":
                    return operands[0]
                case Elementwise(function) if function in _EXACT_FOR_INTEGERS:
                    return _EXACT_FOR_INTEGERS[function](*operands)
                case Elementwise("divide" | "remainder" as function) if all(dims.bounds(n)[0] >= 0 for n in operands):
                    quotient = dims.floor_div(*operands)
                    return quotient if function == "divide" else operands[0] - quotient * operands[1]
        return dims.call(self, *operands)


def _holds_extents(dtype: DType) -> bool:
    return dtype.kind == "b" or (dtype.kind == "i" and dtype.itemsize >= 4)


def contents(value: Value) -> Array | None:
    """The elements of a constant, or those of an `Extents` node as an array of objects."""
    match value.op:
        case Constant():
            return value.op.data
        case Extents(values, shape):
            return np.array(values, object).reshape(shape)
    return None


def fold(node: Value) -> Value | None:
    """The constant or `Extents` node that `node` equals, where its inputs are such nodes."""
    op = node.op
    if not isinstance(op, Primitive) or isinstance(op, Constant | Extents):
        return None
    if not all(isinstance(source.op, Constant | Extents) for source in node.inputs) or _is_symbolic(op):
        return None
    inputs: list[Any] = [contents(source) for source in node.inputs]
    if all(data.dtype != object for data in inputs):
        return constant(op.evaluate(*inputs)) if _is_affordable(node, inputs) else None
    size = node.type.size
    if isinstance(size, Expr) or size > MOST_SYMBOLIC_ELEMENTS or kind_of(node.dtype) not in "biuf":
        return None
    result = _evaluate_symbolic(node, inputs)
    return None if result is None else extents(tuple(result.flat), result.shape, node.dtype)


def _is_affordable(node: Value, inputs: list[Array]) -> bool:
    """A broadcast input holds less than its size says."""
    held = sum(data.nbytes for data in inputs if 0 not in data.strides)
    flops = node.op.flops(node.type, *(source.type for source in node.inputs))
    return (
        dims.bounds(node.type.nbytes)[0] <= MOST_FOLDED_BYTES + 8 * held and dims.bounds(flops)[0] <= MOST_FOLDED_FLOPS
    )


def _is_symbolic(op: Primitive) -> bool:
    return dims.map_dims(op, lambda _: 0) != op


def _evaluate_symbolic(node: Value, inputs: list[Array]) -> Array | None:
    op, dtypes = node.op, tuple(source.dtype for source in node.inputs)
    result: Any
    if isinstance(op, Take):
        result = None if inputs[1].dtype == object else op.evaluate(*inputs)
    elif isinstance(op, Movement):
        result = op.evaluate(*(data.astype(object) for data in inputs))
    elif isinstance(op, Pointwise):
        result = np.frompyfunc(_Deferred(op, dtypes).symbolic, len(inputs), 1)(*inputs)
    elif isinstance(op, Reduce) and len(op.axes) == 1:
        combine: Any = np.frompyfunc(_Deferred(Elementwise(op.function), dtypes * 2).symbolic, 2, 1)
        result = combine.reduce(inputs[0], op.axes[0], keepdims=True, initial=identity_of(op.function, node.dtype))
    else:
        result = None
    return None if result is None else np.asarray(result, object)


class ConstantFolder:
    """Evaluates nodes on demand, for an importer that needs a shape or an axis, and leaves the graph as it is."""

    def __init__(self) -> None:
        self._folded: dict[Value, Value] = {}
        self._told: frozenset[Value] = frozenset()

    def told(self, values: Mapping[Value, Value]) -> ConstantFolder:
        """An evaluator that takes each key of `values` to equal the constant or `Extents` node that it maps to."""
        wiser, stale = ConstantFolder(), set(values)
        for node, folded in self._folded.items():
            if isinstance(folded.op, Constant) or node in self._told or stale.isdisjoint(node.inputs):
                wiser._folded[node] = folded
            else:
                stale.add(node)
        wiser._folded.update(values)
        wiser._told = self._told.union(values)
        return wiser

    def __call__(self, value: Value) -> Array | None:
        return contents(self._fold(value))

    def _fold(self, root: Value) -> Value:
        for node in ancestry([root], stop=self._folded):
            inputs = tuple(self._folded[source] for source in node.inputs)
            if isinstance(node.op, WithSizes):
                self._folded[node] = inputs[0]
            elif isinstance(node.op, Composite) and all(contents(source) is not None for source in inputs):
                self._folded[node] = self._fold(node.op.decompose(*node.inputs))
            else:
                self._folded[node] = fold(node.with_inputs(inputs)) or node
        return self._folded[root]
