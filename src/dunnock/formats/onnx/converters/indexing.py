"""Operators that choose elements by index or by position."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.converters.sources import diagonal_numbers
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.errors import error
from dunnock.ir.graph import Value
from dunnock.ir.types import INT64
from dunnock.ops.base import invalid
from dunnock.ops.elementwise import Cast, apply, cast, where
from dunnock.ops.indexing import Take
from dunnock.ops.movement import Concat, along, narrow, reshape, unsqueeze
from dunnock.ops.sources import Iota, constant


@converts("Gather")
def _gather(node: Node) -> Value:
    x = node.input()
    return Take(node.axis(x.rank, 0))(x, node.input(1))


def _checked(indices: Value, extent: Dim) -> Value:
    """Indices counted from the start. One out of range must fail here: once flattened, it could pass for another."""
    return Take(0)(Iota(extent)(), indices)


def _take_points(x: Value, coordinates: Sequence[Value]) -> Value:
    """Index the leading axes of `x` together, with one broadcast tensor of positions for each."""
    flat = coordinates[0]
    for extent, coordinate in zip(x.shape[1:], coordinates[1:]):
        flat = flat * extent + coordinate
    depth = len(coordinates)
    return Take(0)(reshape(x, [dims.product(x.shape[:depth]), *x.shape[depth:]]), flat)


@converts("GatherElements")
def _gather_elements(node: Node) -> Value:
    x, indices = node.input(), node.input(1)
    axis = node.axis(x.rank, 0)
    if indices.rank != x.rank:
        raise invalid(f"its indices must have the rank of {x.type}, but are {indices.type}")
    coordinates = [
        _checked(indices if place == axis else along(Iota(count)(), place, x.rank), extent)
        for place, (count, extent) in enumerate(zip(indices.shape, x.shape))
    ]
    return _take_points(x, coordinates)


def _coordinates(x: Value, indices: Value, batch_rank: int) -> list[Value]:
    """The positions on each leading axis of `x` that the rows of `indices` name."""
    *points, depth = indices.shape
    if not isinstance(depth, int) or not (0 <= batch_rank <= len(points) and 1 <= depth <= x.rank - batch_rank):
        raise invalid(f"the indices {indices.type} do not fit {x.type} with {batch_rank} batch axes")
    batches = [along(Iota(points[axis])(), axis, len(points)) for axis in range(batch_rank)]
    columns = [reshape(narrow(indices, len(points), column, 1), points) for column in range(depth)]
    return list(map(_checked, batches + columns, x.shape))


@converts("GatherND")
def _gather_nd(node: Node) -> Value:
    x = node.input()
    return _take_points(x, _coordinates(x, node.input(1, min_rank=1), node.integer("batch_dims", 0)))


@converts("ScatterND")
def _scatter_nd(node: Node) -> Value:
    """With indices known ahead, as for an assignment to a slice, each row is taken from the data or the updates."""
    x, indices, updates = node.input(), node.input(1, min_rank=1), node.input(2)
    node.choice("reduction", ("none",))
    depth = len(_coordinates(x, indices, 0))
    points = np.array(node.fixed(1, "indices", "i"), INT64).reshape(-1, depth)
    grid = [extent for extent in x.shape[:depth] if isinstance(extent, int)]
    if len(grid) < depth:
        raise error(f"the axes that it writes to must be fixed, but it has {x.type}", "export with fixed input shapes")
    if ((points < np.negative(grid)) | (points >= grid)).any():
        raise invalid(f"one of its indices lies outside {x.type}")
    rows = np.arange(np.prod(grid)).reshape(grid)
    rows[tuple(points.T)] = rows.size + np.arange(len(points))
    row = x.shape[depth:]
    return Take(0)(Concat(0)(reshape(x, [rows.size, *row]), reshape(updates, [len(points), *row])), constant(rows))


@converts("OneHot")
def _one_hot(node: Node) -> Value:
    indices, depth, values = cast(node.input(), INT64), node.scalar(1, "depth"), node.input(2)
    if values.shape != (2,):
        raise invalid(f"its values must be two numbers, but are {values.type}")
    if node.input(1).dtype.kind == "f":
        depth = int(Cast(INT64).evaluate(np.array(node.scalar(1, "depth", fixed=True))))
    axis = node.axis(indices.rank + 1, -1)
    positions = unsqueeze(where(indices < 0, indices + depth, indices), [axis])
    is_hot = apply("equal", positions, along(Iota(depth)(), axis, positions.rank))
    return where(is_hot, narrow(values, 0, 1, 1), narrow(values, 0, 0, 1))


@converts("Trilu")
def _trilu(node: Node) -> Value:
    x, given = node.input(min_rank=2), node.optional(1)
    diagonals, edge = diagonal_numbers(*x.shape[-2:]), 0 if given is None else reshape(given, ())
    kept = apply("less_equal", edge, diagonals) if node.flag("upper", True) else apply("less_equal", diagonals, edge)
    return where(kept, x, 0)
