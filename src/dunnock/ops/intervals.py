"""Interval analysis: the least and the most that a tensor's elements can be, which bounds a size that data decides."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.graph import ancestry
from dunnock.ir.types import BOOL, INT8, UINT8
from dunnock.ir.values import Cast, Constant, Elementwise, Extents, Value
from dunnock.ops.control import WithSizes
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Movement
from dunnock.ops.primitives.reduction import ArgExtreme, Reduce
from dunnock.ops.primitives.sorting import ArgSort
from dunnock.ops.primitives.sources import Iota

_MOST_SCANNED_ELEMENTS = 1024


class Interval(NamedTuple):
    """An end that is not known is None."""

    low: Dim | None = None
    high: Dim | None = None

    def starts_from(self, least: int) -> bool:
        return self.low is not None and dims.at_least(self.low, least) == 1


def _of_all(combine: Callable[..., Dim], *ends: Dim | None) -> Dim | None:
    return None if None in ends else combine(*ends)


def _of_any(combine: Callable[..., Dim], *ends: Dim | None) -> Dim | None:
    known = [end for end in ends if end is not None]
    return combine(*known) if known else None


def _hull(intervals: Iterable[Interval]) -> Interval:
    lows, highs = zip(*intervals)
    return Interval(_of_all(dims.minimum, *lows), _of_all(dims.maximum, *highs))


def _product(a: Interval, b: Interval) -> Interval:
    if not (a.starts_from(0) and b.starts_from(0)):
        return Interval()
    return Interval(_of_all(operator.mul, a.low, b.low), _of_all(operator.mul, a.high, b.high))


def _of_function(function: str, operands: list[Interval]) -> Interval:
    match function, operands:
        case "add", [a, b]:
            return Interval(_of_all(operator.add, a.low, b.low), _of_all(operator.add, a.high, b.high))
        case "subtract", [a, b]:
            return Interval(_of_all(operator.sub, a.low, b.high), _of_all(operator.sub, a.high, b.low))
        case "negative", [a]:
            return _of_function("subtract", [Interval(0, 0), a])
        case "multiply", [a, b]:
            return _product(a, b)
        case "divide", [a, Interval(int(divisor), _)] if divisor > 0:
            high = None if a.high is None else dims.ceil_div(dims.maximum(a.high, 0), divisor)
            return Interval(0 if a.starts_from(0) else None, high)
        case "minimum", [a, b]:
            return Interval(_of_all(dims.minimum, a.low, b.low), _of_any(dims.minimum, a.high, b.high))
        case "maximum", [a, b]:
            return Interval(_of_any(dims.maximum, a.low, b.low), _of_all(dims.maximum, a.high, b.high))
        case "where", [_, *choices]:
            return _hull(choices)
        case "floor" | "ceil" | "rint", [a]:
            return a
    return Interval()


def _of_node(node: Value, operands: list[Interval]) -> Interval:
    match node.op:
        case Constant() if node.dtype.kind in "biuf" and 0 < node.op.data.size <= _MOST_SCANNED_ELEMENTS:
            low, high = node.op.data.min().item(), node.op.data.max().item()
            return Interval(math.floor(low), math.ceil(high)) if math.isfinite(high - low) else Interval()
        case _ if node.dtype == BOOL:
            return Interval(0, 1)
        case _ if node.dtype in (INT8, UINT8):
            return Interval(int(np.iinfo(node.dtype).min), int(np.iinfo(node.dtype).max))
        case _ if node.dtype.kind not in "if" or node.dtype.itemsize < 4:  # These wrap or round too soon.
            return Interval()
        case Extents(values) if node.dtype.kind == "i":
            return _hull(Interval(value, value) for value in values)
        case Cast() if node.inputs[0].dtype.kind == "f":
            return _hull([operands[0], Interval(0, 0)])  # NaN becomes 0.
        case Cast() | Take() | WithSizes():
            return operands[0]
        case Movement():
            return _hull(operands)
        case Elementwise(function):
            return _of_function(function, operands)
        case Reduce(function, axes):
            count = dims.product(node.inputs[0].shape[axis] for axis in axes)
            if function == "add":
                return _product(operands[0], Interval(count, count))
            if function == "maximum":  # That of nothing is the least number of its type.
                return operands[0] if dims.at_least(count, 1) == 1 else Interval(None, operands[0].high)
        case ArgExtreme() | ArgSort():
            return Interval(0, node.inputs[0].shape[node.op.axis])
        case Iota(count):
            return Interval(0, count)
    return Interval()


class Intervals:
    """Calling it gives a value's interval, and remembers those of its ancestors."""

    def __init__(self) -> None:
        self._found: dict[Value, Interval] = {}

    def __call__(self, root: Value) -> Interval:
        for node in ancestry([root], stop=self._found):
            self._found[node] = _of_node(node, [self._found[source] for source in node.inputs])
        return self._found[root]
