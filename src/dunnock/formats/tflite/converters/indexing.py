"""Operators that read or write by index or by position."""

from __future__ import annotations

import numpy as np

from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Shape
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import check_kind, invalid, normalize_axis, with_extent
from dunnock.ir.types import BOOL, FLOAT32, INT64, parameters
from dunnock.ir.values import Value, apply, cast, constant, where
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.gathering import (
    checked,
    coordinates_of,
    flattened,
    from_start,
    reverse_prefixes,
    take_along,
    take_points,
)
from dunnock.ops.functions.ranges import diagonal_numbers
from dunnock.ops.functions.selection import coordinates_at, unique_rows, where_true
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import along, broadcast_to, move_axis, narrow, pad, reshape, transpose, unsqueeze
from dunnock.ops.primitives.reduction import Combiner, identity_of
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sorting import ArgSort
from dunnock.ops.primitives.sources import Iota

_SEGMENT_COMBINERS: dict[str, Combiner] = {"SUM": "add", "PROD": "multiply", "MAX": "maximum", "MIN": "minimum"}


def _indices(node: Node, index: int, *, rank: int | None = None, min_rank: int = 0) -> Value:
    indices = node.stored(index, rank=rank, min_rank=min_rank)
    check_kind("i", indices=indices.type)
    return cast(indices, INT64)


def _points(x: Value, indices: Value) -> list[Value]:
    """The checked position on each leading axis of `x` that the rows of `indices` name."""
    return coordinates_of(x, from_start(indices, dims.maximum(0, *x.shape)), 0)


@converts("GATHER")
def _gather(node: Node) -> Value:
    x, indices = node.copied(), _indices(node, 1)
    axis, batch_rank = normalize_axis(node.option("axis"), x.rank), node.option("batch_dims")
    batch_rank += indices.rank if batch_rank < 0 else 0
    indices = from_start(indices, x.shape[axis])
    if not batch_rank:
        return Take(axis)(x, indices)
    if not 0 < batch_rank <= min(axis, indices.rank):
        raise invalid(f"it cannot have {batch_rank} batch axes with axis {axis} and the indices {indices.type}")
    indices = reshape(indices, (*x.shape[:batch_rank], *indices.shape[batch_rank:]))
    batches = [along(Iota(x.shape[place])(), place, indices.rank) for place in range(batch_rank)]
    taken = take_points(move_axis(x, axis, batch_rank), [*batches, checked(indices, x.shape[axis])])
    picked, between = range(batch_rank, indices.rank), range(indices.rank, indices.rank + axis - batch_rank)
    return transpose(taken, [*range(batch_rank), *between, *picked, *range(between.stop, taken.rank)])


@converts("GATHER_ND")
def _gather_nd(node: Node) -> Value:
    x = node.copied()
    return take_points(x, _points(x, _indices(node, 1, min_rank=1)))


@converts("EMBEDDING_LOOKUP")
def _embedding_lookup(node: Node) -> Value:
    table, quantization = node.stored_weights(1, min_rank=2), node.tensor(1).quantization
    rows = from_start(_indices(node, 0, rank=1), table.shape[0])
    if table.dtype == node.output.dtype:
        return Take(0)(node.copied(1), rows)
    real = node.weights(1)
    if quantization is None or quantization.axis != 0:
        return Take(0)(real, rows)
    # The rows are taken before they are scaled, so that the table stays small.
    scale, zero_point = parameters(quantization, table.rank)
    if zero_point.any():
        raise unsupported("a table with a zero point for each row")
    return cast(Take(0)(table, rows), FLOAT32) * (Take(0)(constant(scale), rows) if scale.ndim else constant(scale))


@converts("ONE_HOT")
def _one_hot(node: Node) -> Value:
    indices, (depth,) = _indices(node, 0), node.extents(1, "depth", 1)
    axis = normalize_axis(node.option("axis"), indices.rank + 1)
    is_hot = apply("equal", unsqueeze(indices, [axis]), along(Iota(depth)(), axis, indices.rank + 1))
    return where(is_hot, reshape(node.copied(2), ()), reshape(node.copied(3), ()))


@converts("TOPK_V2")
def _top_k(node: Node) -> list[Value]:
    x = node.stored(min_rank=1)
    (count,) = node.extents(1, "k", 1, x.shape[-1])
    places = narrow(ArgSort(x.rank - 1, descending=True)(x), x.rank - 1, 0, count)
    return [take_along(x, places, x.rank - 1), cast(places, node.outputs[-1].dtype if node.outputs else INT64)]


@converts("WHERE")
def _where(node: Node) -> Value:
    x = node.stored(min_rank=1)
    return transpose(coordinates_at(where_true(cast(x, BOOL), node.sizes), x), (1, 0))


@converts("UNIQUE")
def _unique(node: Node) -> list[Value]:
    node.ignore("idx_out_type")  # The second result's type says the same.
    x = node.stored(rank=1)
    firsts, groups, _ = unique_rows(unsqueeze(x, [1]), node.sizes, is_sorted=False)
    return [Take(0)(x, firsts), cast(groups, node.outputs[-1].dtype if node.outputs else INT64)]


@converts("REVERSE_SEQUENCE")
def _reverse_sequence(node: Node) -> Value:
    x, lengths = node.copied(), _indices(node, 1, rank=1)
    axis, batch_axis = (normalize_axis(node.option(name), x.rank) for name in ("seq_dim", "batch_dim"))
    return reverse_prefixes(x, lengths, axis, batch_axis)


def _scatter_points(x: Value, indices: Value, updates: Value, function: Combiner | None) -> Value:
    points = _points(x, indices)
    rows, flat = flattened(x, points)
    return reshape(Scatter(function)(rows, flat, updates), x.shape)


@converts("SCATTER_ND")
def _scatter_nd(node: Node) -> Value:
    updates = node.stored(1)
    zeros = broadcast_to(constant(0, updates.dtype), node.extents(2, "shape"))
    return _scatter_points(
        zeros, _indices(node, 0, min_rank=1), updates, "maximum" if updates.dtype.kind == "b" else "add"
    )


@converts("SPARSE_TO_DENSE")
def _sparse_to_dense(node: Node) -> Value:
    node.ignore("validate_indices")  # LiteRT does not look at it either.
    indices = _indices(node, 0)
    indices = indices if indices.rank == 2 else reshape(indices, [indices.type.size, 1])
    dense = broadcast_to(reshape(node.stored(3), ()), node.extents(1, "shape"))
    values = node.stored(2)
    if values.rank:
        values = expect_shape(values, indices.shape[:1], "values")
    return _scatter_points(dense, indices, broadcast_to(values, indices.shape[:1]), None)


def _segments(x: Value, ids: Value, count: dims.Dim, function: Combiner) -> Value:
    start = identity_of(function, x.dtype)
    if x.dtype.kind == "f":  # An empty segment's extreme is finite in TensorFlow.
        start = np.clip(start, np.finfo(x.dtype).min, np.finfo(x.dtype).max)
    return Scatter(function)(broadcast_to(constant(start, x.dtype), [count, *x.shape[ids.rank :]]), ids, x)


@converts(*(f"UNSORTED_SEGMENT_{name}" for name in _SEGMENT_COMBINERS))
def _unsorted_segments(node: Node) -> Value:
    (count,) = node.extents(2, "number of segments", 1)
    return _segments(node.stored(), _indices(node, 1), count, _SEGMENT_COMBINERS[node.operator.rpartition("_")[2]])


@converts("SEGMENT_SUM")
def _segment_sum(node: Node) -> Value:
    ids = node.fixed(1, "segment ids")
    if sorted(ids) != ids or min(ids, default=0) < 0:
        raise invalid("its segment ids must be sorted, and not negative")
    return _segments(node.stored(), _indices(node, 1, rank=1), max(ids, default=-1) + 1, "add")


def _with_diagonal(x: Value, diagonal: Value) -> Value:
    rows, columns = x.shape[-2:]
    expected: Shape = (*x.shape[:-2], dims.minimum(rows, columns))
    diagonal = expect_shape(diagonal, expected, "diagonal")
    zeros = (0,) * diagonal.rank
    by_column = pad(diagonal, zeros, with_extent(zeros, diagonal.rank - 1, columns - expected[-1]))
    return where(apply("equal", diagonal_numbers(rows, columns), 0), unsqueeze(by_column, [-2]), x)


@converts("MATRIX_DIAG")
def _matrix_diag(node: Node) -> Value:
    diagonal = node.stored(min_rank=1)
    return _with_diagonal(broadcast_to(constant(0, diagonal.dtype), [*diagonal.shape, diagonal.shape[-1]]), diagonal)


@converts("MATRIX_SET_DIAG")
def _matrix_set_diag(node: Node) -> Value:
    return _with_diagonal(node.copied(min_rank=2), node.copied(1))
