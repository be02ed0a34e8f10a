"""Operators that make a tensor from attributes or shapes."""

from __future__ import annotations

import numpy as np

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.formats.onnx.tensors import dtype_of
from dunnock.ir.rules import invalid
from dunnock.ir.types import FLOAT32, INT64, TEXT, Array
from dunnock.ir.values import Constant, Value, apply, cast, constant, extents
from dunnock.ops.functions.ranges import diagonal_numbers, range_between
from dunnock.ops.primitives.movement import broadcast_to


def _constant_data(node: Node) -> Array:
    for name, read, dtype in (
        ("value_float", node.number, FLOAT32),
        ("value_floats", node.numbers, FLOAT32),
        ("value_int", node.integer, INT64),
        ("value_ints", node.integers, INT64),
        ("value_string", node.text, TEXT),
        ("value_strings", node.texts, TEXT),
    ):
        if node.has(name):
            return np.array(read(name), dtype)
    return node.sparse_tensor("sparse_value") if node.has("sparse_value") else node.tensor("value")


@converts("Constant")
def _constant(node: Node) -> Value:
    return Constant(_constant_data(node), node.output_names[0])()


@converts("ConstantOfShape")
def _constant_of_shape(node: Node) -> Value:
    fill = node.tensor("value") if node.has("value") else np.zeros((), FLOAT32)
    if fill.size != 1:
        raise invalid(f"its value must be one number, but has {fill.size}")
    return broadcast_to(constant(fill.reshape(())), node.extents(0, "shape"))


@converts("Shape")
def _shape(node: Node) -> Value:
    x = node.input()
    chosen = x.shape[node.integer("start", 0) : node.integer("end", x.rank)]
    return extents(chosen, (len(chosen),))


@converts("Size")
def _size(node: Node) -> Value:
    return extents((node.input().type.size,), ())


@converts("Range")
def _range(node: Node) -> Value:
    node.ignore("stash_type")  # Narrow floats are always counted in float32.
    return range_between(node.input(0), node.input(1), node.input(2), node.sizes)


@converts("EyeLike")
def _eye_like(node: Node) -> Value:
    x = node.input()
    if x.rank != 2:
        raise invalid(f"its input must be a matrix, but is {x.type}")
    dtype = dtype_of(node.integer("dtype"), "its result") if node.has("dtype") else x.dtype
    return cast(apply("equal", diagonal_numbers(*x.shape), node.integer("k", 0)), dtype)
