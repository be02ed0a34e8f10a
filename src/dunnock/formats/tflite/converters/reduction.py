"""Reductions and running sums."""

from __future__ import annotations

from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.node import Node
from dunnock.ir.rules import normalize_axis, with_extent
from dunnock.ir.types import INT64
from dunnock.ir.values import Value, cast
from dunnock.ops.composites.cumulative import accumulate
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.reduction import ArgExtreme, Combiner, mean, reduce

_COMBINERS: dict[str, Combiner] = {
    "SUM": "add",
    "REDUCE_PROD": "multiply",
    "REDUCE_MAX": "maximum",
    "REDUCE_MIN": "minimum",
    "REDUCE_ANY": "maximum",
    "REDUCE_ALL": "minimum",
}


@converts("MEAN", *_COMBINERS)
def _reduce(node: Node) -> Value:
    x = node.input()
    axes = sorted({normalize_axis(axis, x.rank) for axis in node.fixed(1, "axes") if x.rank})
    if node.operator == "MEAN":
        result = cast(mean(x if x.dtype.kind == "f" else cast(x, INT64), axes), x.dtype)
    else:
        result = reduce(_COMBINERS[node.operator], x, axes)
    if node.option("keep_dims"):
        return result
    return reshape(result, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


@converts("ARG_MAX", "ARG_MIN")
def _arg_extreme(node: Node) -> Value:
    node.ignore("output_type")
    x = node.stored()
    axis = node.axis(1, x.rank)
    find = ArgExtreme("maximum" if node.operator == "ARG_MAX" else "minimum", axis)
    found = find(cast(x, INT64) if x.dtype.kind == "b" else x)
    return cast(reshape(found, with_extent(x.shape, axis)), node.output.dtype)


@converts("CUMSUM")
def _cumulative_sum(node: Node) -> Value:
    x = node.input()
    return accumulate(
        "add", x, node.axis(1, x.rank), exclusive=node.option("exclusive"), backward=node.option("reverse")
    )
