"""Indexing several axes at once, by way of `Take` on one."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.rules import check_kind, invalid
from dunnock.ir.types import INT64
from dunnock.ir.values import Value, cast, constant, where
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import along, broadcast_to, narrow, reshape
from dunnock.ops.primitives.sources import Iota


def checked(indices: Value, extent: Dim) -> Value:
    """Indices counted from the start. One out of range must fail here: once flattened, it could pass for another."""
    return Take(0)(Iota(extent)(), indices)


def flat_position(coordinates: Sequence[Value], shape: Shape) -> Value:
    flat = coordinates[0] if coordinates else constant(0, INT64)
    for extent, coordinate in zip(shape[1:], coordinates[1:]):
        flat = flat * extent + coordinate
    return flat


def flattened(x: Value, coordinates: Sequence[Value]) -> tuple[Value, Value]:
    """`x` with its leading axes as one, and the positions there, from one broadcast tensor of positions for each."""
    depth = len(coordinates)
    return reshape(x, [dims.product(x.shape[:depth]), *x.shape[depth:]]), flat_position(coordinates, x.shape)


def take_points(x: Value, coordinates: Sequence[Value]) -> Value:
    return Take(0)(*flattened(x, coordinates))


def coordinates_of(x: Value, indices: Value, batch_rank: int) -> list[Value]:
    """The positions on each leading axis of `x` that the rows of `indices` name."""
    *points, depth = indices.shape
    if not isinstance(depth, int) or not (0 <= batch_rank <= len(points) and 1 <= depth <= x.rank - batch_rank):
        raise invalid(f"the indices {indices.type} do not fit {x.type} with {batch_rank} batch axes")
    batches = [along(Iota(points[axis])(), axis, len(points)) for axis in range(batch_rank)]
    columns = [reshape(narrow(indices, len(points), column, 1), points) for column in range(depth)]
    return list(map(checked, batches + columns, x.shape))


def coordinates_along(x: Value, indices: Value, axis: int) -> list[Value]:
    """The positions on each axis of `x`, where each index names one in its own row of `axis`."""
    if indices.rank != x.rank:
        raise invalid(f"its indices must have the rank of {x.type}, but are {indices.type}")
    return [
        checked(indices if place == axis else along(Iota(count)(), place, x.rank), extent)
        for place, (count, extent) in enumerate(zip(indices.shape, x.shape))
    ]


def take_along(x: Value, indices: Value, axis: int) -> Value:
    return take_points(x, coordinates_along(x, indices, axis))


def from_start(indices: Value, extent: Dim) -> Value:
    """For formats in which a negative index is an error. It is moved out of the range that counts from the end."""
    indices = cast(indices, INT64)
    return where(indices < 0, indices - extent, indices)


def reverse_prefixes(x: Value, lengths: Value, axis: int, batch_axis: int) -> Value:
    """For each position of `batch_axis`, reverse the first so many of `axis`."""
    if axis == batch_axis:
        raise invalid("its sequence and batch axes must differ")
    check_kind("i", lengths=lengths.type)
    lengths = checked(from_start(reshape(lengths, [x.shape[batch_axis]]), x.shape[axis] + 1), x.shape[axis] + 1)
    lengths, places = along(lengths, batch_axis, x.rank), along(Iota(x.shape[axis])(), axis, x.rank)
    sources = where(places < lengths, lengths - places - 1, places)
    return take_along(x, broadcast_to(sources, x.shape), axis)
