"""Reductions and running sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.rules import normalize_axis
from dunnock.ir.types import FLOAT64, kind_of
from dunnock.ir.values import Value, apply, cast, where
from dunnock.ops.composites.cumulative import accumulate, log_cumulative_sum_exp
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.reduction import ArgExtreme, Combiner, mean, reduce


def _real(x: Value) -> Value:
    return widened(x) if kind_of(x.dtype) == "f" else cast(x, FLOAT64)


def _sum_of_squares(x: Value, axes: Sequence[int]) -> Value:
    return reduce("add", x * x, axes)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    peak = reduce("maximum", x, axes)
    shift = where(apply("abs", peak) < math.inf, peak, 0)
    return apply("log", reduce("add", apply("exp", x - shift), axes)) + shift


_REDUCTIONS: dict[str, Callable[[Value, Sequence[int]], Value]] = {
    "ReduceSum": lambda x, axes: reduce("add", x, axes),
    "ReduceProd": lambda x, axes: reduce("multiply", x, axes),
    "ReduceMax": lambda x, axes: reduce("maximum", x, axes),
    "ReduceMin": lambda x, axes: reduce("minimum", x, axes),
    "ReduceMean": lambda x, axes: mean(widened(x), axes),
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda x, axes: reduce("add", apply("abs", x), axes),
    "ReduceL2": lambda x, axes: apply("sqrt", _sum_of_squares(_real(x), axes)),
    "ReduceLogSum": lambda x, axes: apply("log", reduce("add", _real(x), axes)),
    "ReduceLogSumExp": lambda x, axes: _log_sum_exp(_real(x), axes),
}


def _drop_axes(node: Node, result: Value, axes: Sequence[int]) -> Value:
    if node.flag("keepdims", True):
        return result
    return reshape(result, [extent for axis, extent in enumerate(result.shape) if axis not in axes])


@converts(*_REDUCTIONS)
def _reduce(node: Node) -> Value:
    x = node.input()
    listed = node.axes(1, input_since=13 if node.operator == "ReduceSum" else 18)
    axes = sorted({normalize_axis(axis, x.rank) for axis in listed})
    if not node.flag("noop_with_empty_axes") and not axes:
        axes = list(range(x.rank))
    return _drop_axes(node, cast(_REDUCTIONS[node.operator](x, axes), x.dtype), axes)


@converts("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Value:
    x = node.input()
    axis = node.axis(x.rank, 0)
    find = ArgExtreme("maximum" if node.operator == "ArgMax" else "minimum", axis, node.flag("select_last_index"))
    return _drop_axes(node, find(x), [axis])


@converts("CumSum", "CumProd")
def _cumulative(node: Node) -> Value:
    x, exclusive, backward = node.input(), node.flag("exclusive"), node.flag("reverse")
    axis = normalize_axis(node.scalar(1, "axis", "i", fixed=True), x.rank)
    function: Combiner = "add" if node.operator == "CumSum" else "multiply"
    return accumulate(function, x, axis, exclusive=exclusive, backward=backward)


@converts("LogCumSumExp")
def _log_cumulative_sum_exp(node: Node) -> Value:
    x = node.floating()
    return log_cumulative_sum_exp(x, node.axis(x.rank, 0))
