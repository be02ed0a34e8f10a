"""The operators of `ai.onnx.ml` that prepare features and labels."""

from __future__ import annotations

import numpy as np

from dunnock.formats.onnx.converters.predictions import class_labels, samples
from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.rules import NUMERIC, check_kind, invalid
from dunnock.ir.types import FLOAT32, FLOAT64, INT64, TEXT, Array, DType, kind_of
from dunnock.ir.values import Value, apply, cast, constant, where
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.gathering import checked, from_start
from dunnock.ops.host.text import Find
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Concat, narrow, pad, reshape, unsqueeze
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.primitives.sources import Iota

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
        names = np.array(node.texts("classes_strings"), TEXT)
        return _between(node, names, np.arange(len(names), dtype=INT64))
    return _mapped(node, _listed(node, "keys"), _listed(node, "values"))


@converts("CategoryMapper", domain=MACHINE_LEARNING)
def _category_mapper(node: Node) -> Value:
    return _between(node, _listed(node, "cats"), np.array(node.texts("cats_strings"), TEXT))


def _between(node: Node, first: Array, second: Array) -> Value:
    """From whichever has the input's type, to the other."""
    return _mapped(node, first, second) if node.input().dtype == first.dtype else _mapped(node, second, first)


def _mapped(node: Node, keys: Array, values: Array) -> Value:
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


def _by_feature(x: Value, numbers: Array, role: str) -> Value:
    """One for all, or one for each column."""
    if numbers.size > 1 and (not x.rank or dims.equal(x.shape[min(1, x.rank - 1)], numbers.size) == 0):
        raise invalid(f"it has {numbers.size} {role} for {x.type}")
    return constant(numbers.reshape(-1 if numbers.size > 1 else ()), x.dtype)


@converts("Scaler", domain=MACHINE_LEARNING)
def _scaler(node: Node) -> Value:
    check_kind(NUMERIC, input=node.input().type)
    x = node.input() if node.input().dtype == FLOAT64 else cast(node.input(), FLOAT32)
    offset, scale = (_by_feature(x, np.array(node.numbers(name)), f"{name}s") for name in ("offset", "scale"))
    return cast((x - offset) * scale, FLOAT32)


@converts("Imputer", domain=MACHINE_LEARNING)
def _imputer(node: Node) -> Value:
    node.ignore("replaced_value_float", "replaced_value_int64", "imputed_value_floats", "imputed_value_int64s")
    x = node.input()
    imputed: tuple[float, ...]
    if x.dtype.kind == "f":
        replaced, imputed = node.number("replaced_value_float", 0), node.numbers("imputed_value_floats")
    else:
        replaced, imputed = node.integer("replaced_value_int64", 0), node.integers("imputed_value_int64s")
    is_missing = apply("equal", x, replaced) if replaced == replaced else apply("not", apply("equal", x, x))
    return where(is_missing, _by_feature(x, np.array(imputed), "imputed values"), x)


@converts("Normalizer", domain=MACHINE_LEARNING)
def _normalizer(node: Node) -> Value:
    x, norm = samples(node), node.choice("norm", ("MAX", "L1", "L2"))
    size = (
        reduce("maximum", x, [1]) if norm == "MAX" else reduce("add", apply("abs", x) if norm == "L1" else x * x, [1])
    )
    size = apply("sqrt", size) if norm == "L2" else size
    return reshape(x / where(apply("equal", size, 0), 1, size), node.input().shape)


@converts("OneHotEncoder", domain=MACHINE_LEARNING)
def _one_hot_encoder(node: Node) -> Value:
    node.ignore("cats_int64s", "cats_strings")
    x = node.input()
    categories = (
        np.array(node.texts("cats_strings"), TEXT) if x.dtype == TEXT else np.array(node.integers("cats_int64s"), INT64)
    )
    count = len(categories)
    if x.dtype != TEXT and node.flag("zeros", True):  # This needs no search, and so runs on any back end.
        return cast(apply("equal", unsqueeze(cast(x, INT64), [x.rank]), constant(categories)), FLOAT32)
    places = Find()(cast(x, categories.dtype), constant(categories))
    places = places if node.flag("zeros", True) else checked(from_start(places, count), count)
    return cast(apply("equal", unsqueeze(places, [x.rank]), Iota(count)()), FLOAT32)


@converts("FeatureVectorizer", domain=MACHINE_LEARNING)
def _feature_vectorizer(node: Node) -> Value:
    """Each input is cut or filled up to its width."""
    inputs, widths, columns = node.all_inputs(), node.integers("inputdimensions"), []
    if len(widths) != len(inputs) or min(widths) < 0:
        raise invalid(f"its inputdimensions {list(widths)} do not fit its {len(inputs)} inputs")
    for x, width in zip(inputs, widths):
        rows = reshape(cast(x, FLOAT32), (x.shape[0], dims.product(x.shape[1:])) if x.rank > 1 else (1, x.type.size))
        columns.append(narrow(pad(rows, [0, 0], [0, width]), 1, 0, width))
    return Concat(1)(*columns)


@converts("ZipMap", domain=MACHINE_LEARNING)
def _zip_map(node: Node) -> Value:
    """The graph holds the matrix. A session makes the dicts."""
    rows = samples(node)
    return expect_shape(rows, (rows.shape[0], len(class_labels(node, "classlabels_int64s"))), "input")
