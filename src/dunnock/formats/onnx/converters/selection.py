"""Operators that choose elements by their values."""

from __future__ import annotations

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.rules import invalid, mismatch
from dunnock.ir.types import BOOL
from dunnock.ir.values import Value, cast
from dunnock.ops.functions.gathering import take_along
from dunnock.ops.functions.numerics import widened
from dunnock.ops.functions.selection import coordinates_at, unique_rows, where_true
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import move_axis, narrow, reshape
from dunnock.ops.primitives.sorting import ArgSort


def _flat(x: Value) -> Value:
    return reshape(x, [x.type.size])


@converts("TopK")
def _top_k(node: Node) -> list[Value]:
    node.ignore("sorted")  # Where any order will do, so will the sorted one.
    x = node.input()
    axis = node.axis(x.rank, -1)
    count = node.integer("k") if node.opset < 10 else node.size(1, "K", x.shape[axis])
    if 0 in (dims.at_least(count, 0), dims.at_least(x.shape[axis], count)):
        raise mismatch(f"it cannot take {count} elements from axis {axis} of {x.type}")
    indices = narrow(ArgSort(axis, descending=node.flag("largest", True))(widened(x)), axis, 0, count)
    return [take_along(x, indices, axis), indices]


@converts("NonZero")
def _non_zero(node: Node) -> Value:
    x = node.input()
    return coordinates_at(where_true(cast(x, BOOL), node.sizes), x)


@converts("Compress")
def _compress(node: Node) -> Value:
    x, condition = node.input(), node.input(1)
    if (condition.dtype, condition.rank) != (BOOL, 1):
        raise invalid(f"its condition must be a vector of booleans, but is {condition.type}")
    x = x if node.has("axis") else _flat(x)
    return Take(node.axis(x.rank, 0))(x, where_true(condition, node.sizes))


@converts("Unique")
def _unique(node: Node) -> list[Value]:
    x = node.input() if node.has("axis") else _flat(node.input())
    axis = node.axis(x.rank, 0)
    rows = move_axis(x, axis, 0)
    rows = reshape(rows, (x.shape[axis], node.pin(dims.product(rows.shape[1:]))))
    firsts, groups, counts = unique_rows(rows, node.sizes, is_sorted=node.flag("sorted", True))
    return [Take(axis)(x, firsts), firsts, groups, counts]
