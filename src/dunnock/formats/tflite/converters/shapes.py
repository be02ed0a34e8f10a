"""Operators that keep the elements and their order, or that make a tensor from shapes."""

from __future__ import annotations

from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.node import Node
from dunnock.ir.rules import Checker, broadcast_shapes, invalid, normalize_axis
from dunnock.ir.types import INT32, INT64, DType
from dunnock.ir.values import Value, constant, extents
from dunnock.ops.functions.ranges import range_between
from dunnock.ops.functions.rearranging import reshape_open, squeeze
from dunnock.ops.functions.run_time_shapes import stated_shape
from dunnock.ops.primitives.movement import broadcast_to, reshape, unsqueeze


@converts("RESHAPE")
def _reshape(node: Node) -> Value:
    x, shape = node.copied(), list(node.option("new_shape", ()))
    if node.has(1) and node.stored(1).rank == 1:
        shape = stated_shape(x, node.signed(1, "shape"), node.sizes, copies_zeros=False)
    elif shape == [0]:  # Early converters wrote a scalar so.
        shape = []
    return reshape_open(x, shape)


@converts("SQUEEZE")
def _squeeze(node: Node) -> Value:
    x = node.copied()
    return squeeze(x, sorted({normalize_axis(axis, x.rank) for axis in node.option("squeeze_dims", ())}))


@converts("EXPAND_DIMS")
def _expand_dims(node: Node) -> Value:
    return unsqueeze(node.copied(), node.fixed(1, "axis", 1))


@converts("DENSIFY")
def _densify(node: Node) -> Value:
    return node.stored()  # Sparse weights are made dense as they are read.


@converts("SHAPE")
def _shape(node: Node) -> Value:
    node.ignore("out_type")
    x = node.stored()
    return extents(x.shape, (x.rank,), _integer_type(node))


@converts("RANK")
def _rank(node: Node) -> Value:
    return constant(node.stored().rank, _integer_type(node))


@converts("BROADCAST_ARGS")
def _broadcast_args(node: Node) -> Value:
    shape = broadcast_shapes(Checker(), tuple(node.extents(0, "shape")), tuple(node.extents(1, "shape")))
    return extents(shape, (len(shape),), _integer_type(node))


def _integer_type(node: Node) -> DType:
    if node.output.dtype not in (INT32, INT64):
        raise invalid(f"its result must be int32 or int64, but is {node.output.dtype}")
    return node.output.dtype


@converts("BROADCAST_TO")
def _broadcast_to(node: Node) -> Value:
    return broadcast_to(node.copied(), node.extents(1, "shape"))


@converts("FILL")
def _fill(node: Node) -> Value:
    return broadcast_to(reshape(node.copied(1), ()), node.extents(0, "shape"))


@converts("ZEROS_LIKE")
def _zeros_like(node: Node) -> Value:
    x = node.stored()
    return broadcast_to(constant(0, x.dtype), x.shape)


@converts("RANGE")
def _range(node: Node) -> Value:
    return range_between(node.stored(0), node.stored(1), node.stored(2), node.sizes)
