"""Operators that choose elements by their values."""

from __future__ import annotations

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.rules import invalid, mismatch
from dunnock.ir.types import BOOL, INT64, UINT8
from dunnock.ir.values import Value, cast, constant
from dunnock.ops.functions.gathering import take_along
from dunnock.ops.functions.numerics import widened
from dunnock.ops.functions.selection import coordinates_at, count_true, row_ranks, true_positions
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import broadcast_to, move_axis, narrow, reshape
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sorting import ArgSort
from dunnock.ops.primitives.sources import Iota


def _flat(x: Value) -> Value:
    return reshape(x, [x.type.size])


@converts("TopK")
def _top_k(node: Node) -> list[Value]:
    node.ignore("sorted")  # Where any order will do, so will the sorted one.
    x = node.input()
    axis, count = node.axis(x.rank, -1), node.integer("k") if node.opset < 10 else node.scalar(1, "K", "i")
    if 0 in (dims.at_least(count, 0), dims.at_least(x.shape[axis], count)):
        raise mismatch(f"it cannot take {count} elements from axis {axis} of {x.type}")
    indices = narrow(ArgSort(axis, descending=node.flag("largest", True))(widened(x)), axis, 0, count)
    return [take_along(x, indices, axis), indices]


def _where_true(node: Node, flags: Value) -> Value:
    (positions,) = node.truncate(count_true(flags), (true_positions(flags), 0))
    return positions


@converts("NonZero")
def _non_zero(node: Node) -> Value:
    x = node.input()
    return coordinates_at(_where_true(node, _flat(cast(x, BOOL))), x)


@converts("Compress")
def _compress(node: Node) -> Value:
    x, condition = node.input(), node.input(1)
    if (condition.dtype, condition.rank) != (BOOL, 1):
        raise invalid(f"its condition must be a vector of booleans, but is {condition.type}")
    x = x if node.has("axis") else _flat(x)
    return Take(node.axis(x.rank, 0))(x, _where_true(node, condition))


@converts("Unique")
def _unique(node: Node) -> list[Value]:
    x = node.input() if node.has("axis") else _flat(node.input())
    axis = node.axis(x.rank, 0)
    rows = move_axis(cast(x, UINT8) if x.dtype == BOOL else widened(x), axis, 0)
    length = x.shape[axis]
    groups = row_ranks(reshape(rows, (length, node.pin(dims.product(rows.shape[1:])))))
    zeros = broadcast_to(constant(0, INT64), [length])
    firsts, counts = (
        Scatter("minimum")(zeros + length, groups, Iota(length)()),
        Scatter("add")(zeros, groups, zeros + 1),
    )
    if not node.flag("sorted", True):
        order = ArgSort(0)(firsts)
        firsts, counts, groups = Take(0)(firsts, order), Take(0)(counts, order), Take(0)(ArgSort(0)(order), groups)
    firsts, counts = node.truncate(count_true(counts > 0), (firsts, 0), (counts, 0))
    return [Take(axis)(x, firsts), firsts, groups, counts]
