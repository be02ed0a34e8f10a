"""Choosing elements by their values. Results are worked out at their largest size, and then cut to a count."""

from __future__ import annotations

from dunnock.ir.types import BOOL, INT64, UINT8
from dunnock.ir.values import Value, apply, cast, constant, where
from dunnock.ops.composites.cumulative import Accumulate
from dunnock.ops.data_sizes import DataSizes
from dunnock.ops.functions.gathering import take_along
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Concat, along, broadcast_to, narrow, pad, reshape
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sorting import ArgSort
from dunnock.ops.primitives.sources import Iota


def count_true(flags: Value) -> Value:
    return reshape(reduce("add", cast(flags, INT64), [0]), ())


def true_positions(flags: Value) -> Value:
    """Where a vector of booleans holds, followed by zeros."""
    places = where(flags, Accumulate("add", 0)(cast(flags, INT64)) - 1, -1)
    return Scatter(None)(broadcast_to(constant(0, INT64), flags.shape), places, Iota(flags.shape[0])())


def where_true(flags: Value, sizes: DataSizes) -> Value:
    """The flat positions at which a tensor of booleans holds."""
    flags = reshape(flags, [flags.type.size])
    return sizes.truncate(count_true(flags), (true_positions(flags), 0))[0]


def unique_rows(rows: Value, sizes: DataSizes, *, is_sorted: bool) -> tuple[Value, Value, Value]:
    """Of a matrix: where each distinct row first stands, which of those each row is, and how often each occurs."""
    length = rows.shape[0]
    groups = row_ranks(cast(rows, UINT8) if rows.dtype == BOOL else widened(rows))
    zeros = broadcast_to(constant(0, INT64), [length])
    firsts = Scatter("minimum")(zeros + length, groups, Iota(length)())
    counts = Scatter("add")(zeros, groups, zeros + 1)
    if not is_sorted:
        order = ArgSort(0)(firsts)
        firsts, counts = (Take(0)(each, order) for each in (firsts, counts))
        groups = Take(0)(ArgSort(0)(order), groups)
    firsts, counts = sizes.truncate(count_true(counts > 0), (firsts, 0), (counts, 0))
    return firsts, groups, counts


def _column_ranks(x: Value) -> Value:
    """For each element of a matrix, how many distinct smaller ones its column has. All NaNs count as one."""
    order = ArgSort(0)(x)
    ordered = take_along(x, order, 0)
    previous = Take(0)(ordered, apply("maximum", Iota(x.shape[0])() - 1, 0))
    is_new = apply("and", apply("not", apply("equal", ordered, previous)), apply("equal", previous, previous))
    return take_along(Accumulate("add", 0)(cast(is_new, INT64)), ArgSort(0)(order), 0)


def row_ranks(x: Value) -> Value:
    """For each row of a matrix of fixed width, how many distinct rows come before it in dictionary order."""
    rows, width = x.shape
    assert isinstance(width, int)
    if not width:
        return broadcast_to(constant(0, INT64), [rows])
    ranks = _column_ranks(x)
    while width > 1:  # Two neighbouring ranks make one key, so the width halves.
        ranks = pad(ranks, (0, 0), (0, width % 2))
        width = (width + 1) // 2
        ranks = _column_ranks(narrow(ranks, 1, 0, width, 2) * rows + narrow(ranks, 1, 1, width, 2))
    return reshape(ranks, [rows])


def coordinates_at(positions: Value, x: Value) -> Value:
    """[axis, position]: where in `x` the elements with these flat positions lie."""
    from_last, parts = positions, []
    for extent in reversed(x.shape):
        parts.append(along(apply("fmod", from_last, extent), 1, 2))
        from_last = from_last / extent
    return Concat(0)(*reversed(parts)) if parts else broadcast_to(constant(0, INT64), (0, *positions.shape))
