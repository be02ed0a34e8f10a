"""Operators that write to positions chosen by index."""

from __future__ import annotations

import math

import numpy as np

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.rules import NUMERIC, check_kind, check_same_dtype, invalid, with_extent
from dunnock.ir.types import BOOL, FLOAT64, INT64, Array, kind_of
from dunnock.ir.values import Value, apply, cast, constant, where
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.gathering import checked, coordinates_along, coordinates_of, flat_position, from_start
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Concat, along, broadcast_to, reshape
from dunnock.ops.primitives.reduction import Combiner
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sources import Iota

_COMBINERS: dict[str, Combiner | None] = {
    "none": None,
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}
_FOR_BOOLEANS = {"add": "max", "mul": "min"}


def _reduction(node: Node) -> str:
    return node.choice("reduction", (*_COMBINERS, "mean"))


def _scatter_mean(x: Value, rows: Value, updates: Value) -> Value:
    """No sum overflows unless the mean does."""
    check_kind(NUMERIC, data=x.type)
    check_same_dtype(x.type, updates.type)
    add, wide = Scatter("add"), FLOAT64 if kind_of(x.dtype) == "f" else np.dtype(f"{x.dtype.kind}8")
    one = constant(1, wide)
    counts = add(broadcast_to(one, (x.shape[0], 1)), rows, broadcast_to(one, (*rows.shape, 1)))
    terms = ((cast(x, wide), counts), (cast(updates, wide), Take(0)(counts, rows)))

    def total(function: str) -> Value:
        own, added = (apply(function, term, count) for term, count in terms)
        return add(own, rows, added)

    if wide == FLOAT64:
        plain = add(terms[0][0], rows, terms[1][0]) / counts
        return cast(
            where(apply("abs", plain) < math.inf, plain, total("divide")) if x.dtype == wide else plain, x.dtype
        )
    whole, rest = total("divide"), total("fmod")
    return cast(whole + (rest - apply("remainder", rest, counts)) / counts, x.dtype)


def _scatter(x: Value, coordinates: list[Value], updates: Value, reduction: str) -> Value:
    """`coordinates` name positions on the leading axes of `x`, and broadcast to the leading axes of `updates`."""
    depth = len(coordinates)
    points, width = updates.shape[: updates.rank - x.rank + depth], dims.product(x.shape[depth:])
    rows = reshape(broadcast_to(flat_position(coordinates, x.shape), points), [dims.product(points)])
    operands = reshape(x, (dims.product(x.shape[:depth]), width)), rows, reshape(updates, (*rows.shape, width))
    if reduction == "mean":
        return reshape(_scatter_mean(*operands), x.shape)
    reduction = _FOR_BOOLEANS.get(reduction, reduction) if x.dtype == BOOL else reduction
    return reshape(Scatter(_COMBINERS[reduction])(*operands), x.shape)


@converts("Scatter", "ScatterElements")
def _scatter_elements(node: Node) -> Value:
    x, indices = node.input(), node.input(1)
    coordinates = coordinates_along(x, indices, node.axis(x.rank, 0))
    return _scatter(x, coordinates, expect_shape(node.input(2), indices.shape, "updates"), _reduction(node))


def _assign_known(x: Value, points: Array, updates: Value) -> Value:
    """Each row is taken from the data or the updates. Unlike a scatter, that folds where they hold extents."""
    depth = points.shape[1]
    grid = dims.Sizes({}).shape(x.shape[:depth])
    if ((points < np.negative(grid)) | (points >= grid)).any():
        raise invalid(f"one of its indices lies outside {x.type}")
    rows = np.arange(math.prod(grid)).reshape(grid)
    rows[tuple(points.T)] = rows.size + np.arange(len(points))
    row = x.shape[depth:]
    return Take(0)(Concat(0)(reshape(x, [rows.size, *row]), reshape(updates, [len(points), *row])), constant(rows))


@converts("ScatterND")
def _scatter_nd(node: Node) -> Value:
    x, indices, reduction = node.input(), node.input(1, min_rank=1), _reduction(node)
    depth = node.pin(indices.shape[-1])
    coordinates = coordinates_of(x, reshape(indices, (*indices.shape[:-1], depth)), 0) if depth else []
    updates = expect_shape(node.input(2), (*indices.shape[:-1], *x.shape[depth:]), "updates")
    if depth and reduction == "none" and dims.is_static(x.shape[:depth]):
        points = node.constant_data(indices)
        if points is not None:
            return _assign_known(x, points.astype(INT64).reshape(-1, depth), updates)
    return _scatter(x, coordinates, updates, reduction)


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> Value:
    cache, starts = node.input(min_rank=2), node.optional(2)
    axis = node.axis(cache.rank, -2)
    if axis == 0:
        raise invalid("its axis must not be the batch's")
    update, room = node.input(1, min_rank=cache.rank), cache.shape[axis]
    update = expect_shape(update, with_extent(cache.shape, axis, update.shape[axis]), "update")
    *others, positions = (along(Iota(update.shape[place])(), place, axis + 1) for place in range(axis + 1))
    if starts is not None:
        positions = positions + along(expect_shape(starts, cache.shape[:1], "write_indices"), 0, axis + 1)
    if node.choice("mode", ("linear", "circular")) == "circular":
        positions = apply("remainder", positions, room)
    return _scatter(cache, [*others, checked(from_start(positions, room), room)], update, "none")
