"""Operators that choose elements by index or by position."""

from __future__ import annotations

import numpy as np

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.errors import error
from dunnock.ir.graph import Value
from dunnock.ir.types import INT64
from dunnock.ops.base import invalid
from dunnock.ops.elementwise import Cast, apply, cast, where
from dunnock.ops.gathering import coordinates_of, take_along, take_points
from dunnock.ops.indexing import Take
from dunnock.ops.movement import Concat, along, narrow, reshape, unsqueeze
from dunnock.ops.ranges import diagonal_numbers
from dunnock.ops.sources import Iota, constant


@converts("Gather")
def _gather(node: Node) -> Value:
    x = node.input()
    return Take(node.axis(x.rank, 0))(x, node.input(1))


@converts("GatherElements")
def _gather_elements(node: Node) -> Value:
    x, indices = node.input(), node.input(1)
    axis = node.axis(x.rank, 0)
    if indices.rank != x.rank:
        raise invalid(f"its indices must have the rank of {x.type}, but are {indices.type}")
    return take_along(x, indices, axis)


@converts("GatherND")
def _gather_nd(node: Node) -> Value:
    x = node.input()
    return take_points(x, coordinates_of(x, node.input(1, min_rank=1), node.integer("batch_dims", 0)))


@converts("ScatterND")
def _scatter_nd(node: Node) -> Value:
    """With indices known ahead, as for an assignment to a slice, each row is taken from the data or the updates."""
    x, indices, updates = node.input(), node.input(1, min_rank=1), node.input(2)
    node.choice("reduction", ("none",))
    depth = len(coordinates_of(x, indices, 0))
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
