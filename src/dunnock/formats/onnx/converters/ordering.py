"""Operators whose result depends on an order: of the elements, or of the updates to them."""

from __future__ import annotations

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.graph import Value
from dunnock.ops.base import invalid
from dunnock.ops.gathering import checked, flattened, take_along
from dunnock.ops.movement import along, narrow, reshape
from dunnock.ops.reduction import Combiner
from dunnock.ops.scattering import Scatter
from dunnock.ops.sorting import ArgSort
from dunnock.ops.sources import Iota

_COMBINERS: dict[str, Combiner | None] = {
    "none": None,
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}


@converts("TopK")
def _top_k(node: Node) -> list[Value]:
    node.ignore("sorted")  # Where any order will do, so will this one.
    x = node.input(min_rank=1)
    axis, count = node.axis(x.rank, -1), node.integer("k") if node.opset < 10 else node.scalar(1, "k", "i")
    places = narrow(ArgSort(axis, descending=node.flag("largest", True))(x), axis, 0, count)
    return [take_along(x, places, axis), places]


@converts("ScatterElements")
def _scatter_elements(node: Node) -> Value:
    x, indices, updates = node.input(min_rank=1), node.input(1), node.input(2)
    axis, function = node.axis(x.rank, 0), _COMBINERS[node.choice("reduction", _COMBINERS)]
    if indices.rank != x.rank:
        raise invalid(f"its indices must have the rank of {x.type}, but are {indices.type}")
    coordinates = [
        checked(indices if place == axis else along(Iota(count)(), place, x.rank), extent)
        for place, (count, extent) in enumerate(zip(indices.shape, x.shape))
    ]
    return reshape(Scatter(function)(*flattened(x, coordinates), updates), x.shape)
