"""The operators of `ai.onnx.ml` that prepare features and labels."""

from __future__ import annotations

import numpy as np

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import NUMERIC, check_kind, invalid
from dunnock.ir.types import FLOAT32, FLOAT64, INT64, TEXT, Array, DType, kind_of
from dunnock.ir.values import Value, cast, constant
from dunnock.ops.functions.gathering import from_start
from dunnock.ops.host.text import Find
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import reshape, unsqueeze

MACHINE_LEARNING = "ai.onnx.ml"


def _listed(node: Node, role: str) -> Array:
    for suffix, read, dtype in (
        ("floats", node.numbers, FLOAT32),
        ("int64s", node.integers, INT64),
        ("strings", node.texts, TEXT),
    ):
        if node.has(f"{role}_{suffix}"):
            return np.array(read(f"{role}_{suffix}"), dtype)
    return node.tensor(f"{role}_tensor")


def _default(node: Node, dtype: DType) -> Array:
    node.ignore("default_float", "default_int64", "default_string")
    if node.has("default_tensor"):
        stated = node.tensor("default_tensor")
        if stated.dtype != dtype or stated.size != 1:
            raise invalid(f"its default must be one {dtype}, but is {stated.dtype}{list(stated.shape)}")
        return stated.ravel()
    if dtype == TEXT:
        return np.array([node.text("default_string", "_Unused")], TEXT)
    number = node.number("default_float", -0.0) if kind_of(dtype) == "f" else node.integer("default_int64", -1)
    return np.array([number]).astype(dtype)


@converts("LabelEncoder", domain=MACHINE_LEARNING)
def _label_encoder(node: Node) -> Value:
    if node.has("classes_strings"):
        raise unsupported("the first version of this operator", "export the model with ai.onnx.ml of opset 2 or later")
    keys, values = _listed(node, "keys"), _listed(node, "values")
    if keys.shape != values.shape:
        raise invalid(f"it has {keys.size} keys, but {values.size} values")
    places = Find()(node.input(), constant(keys))
    return Take(0)(constant(np.concatenate([values, _default(node, values.dtype)])), places)


@converts("Binarizer", domain=MACHINE_LEARNING)
def _binarizer(node: Node) -> Value:
    x = node.input()
    check_kind(NUMERIC, input=x.type)
    return cast((x if x.dtype == FLOAT32 else cast(x, FLOAT64)) > node.number("threshold", 0), x.dtype)


@converts("ArrayFeatureExtractor", domain=MACHINE_LEARNING)
def _array_feature_extractor(node: Node) -> Value:
    x, indices = node.input(min_rank=1), node.input(1)
    check_kind("i", indices=indices.type)
    rows = unsqueeze(x, [0]) if x.rank == 1 else x
    return Take(rows.rank - 1)(rows, from_start(reshape(indices, [indices.type.size]), x.shape[-1]))
