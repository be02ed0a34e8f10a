"""Operators that choose elements by index or by position."""

from __future__ import annotations

import numpy as np

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.rules import normalize_axis
from dunnock.ir.types import INT64, kind_of
from dunnock.ir.values import Cast, Value, apply, cast, where
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.gathering import coordinates_of, reverse_prefixes, take_along, take_points
from dunnock.ops.functions.ranges import diagonal_numbers
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import along, narrow, reshape, unsqueeze
from dunnock.ops.primitives.sources import Iota


@converts("Gather")
def _gather(node: Node) -> Value:
    x = node.input()
    return Take(node.axis(x.rank, 0))(x, node.input(1))


@converts("GatherElements")
def _gather_elements(node: Node) -> Value:
    x = node.input()
    return take_along(x, node.input(1), node.axis(x.rank, 0))


@converts("GatherND")
def _gather_nd(node: Node) -> Value:
    x, indices = node.input(), node.input(1, min_rank=1)
    indices = reshape(indices, (*indices.shape[:-1], node.pin(indices.shape[-1])))
    return take_points(x, coordinates_of(x, indices, node.integer("batch_dims", 0)))


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> Value:
    x = node.input(min_rank=2)
    time, batch = (normalize_axis(node.integer(*named), x.rank) for named in (("time_axis", 0), ("batch_axis", 1)))
    return reverse_prefixes(x, node.input(1), time, batch)


@converts("OneHot")
def _one_hot(node: Node) -> Value:
    indices, depth, values = (
        cast(node.input(), INT64),
        node.scalar(1, "depth"),
        expect_shape(node.input(2), [2], "values"),
    )
    if kind_of(node.input(1).dtype) == "f":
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
