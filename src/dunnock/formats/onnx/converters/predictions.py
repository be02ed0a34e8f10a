"""What the classifiers and regressors of `ai.onnx.ml` share. Where the standard is silent, they follow ONNX Runtime."""

from __future__ import annotations

import math

import numpy as np

from dunnock.formats.onnx.node import Node
from dunnock.ir.rules import NUMERIC, check_kind, invalid
from dunnock.ir.types import FLOAT32, INT64, TEXT, Array, DType
from dunnock.ir.values import Value, apply, cast, constant, where
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Concat, reshape, unsqueeze
from dunnock.ops.primitives.reduction import ArgExtreme, reduce

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_WINITZKI = 0.147
_ZERO = 1e-7


def samples(node: Node, dtype: DType = FLOAT32) -> Value:
    """A row for each. A vector is one sample."""
    x = node.input(min_rank=1)
    check_kind(NUMERIC, input=x.type)
    if x.rank > 2:
        raise invalid(f"its input must be a vector or a matrix, but is {x.type}")
    return cast(x if x.rank == 2 else unsqueeze(x, [0]), dtype)


def floats(node: Node, name: str) -> Array:
    """Empty if it is left out."""
    if node.has(f"{name}_as_tensor"):
        node.ignore(name)
        return node.tensor(f"{name}_as_tensor").ravel()
    return np.array(node.numbers(name) if node.has(name) else (), FLOAT32)


def class_labels(node: Node, integers: str) -> Array:
    names, numbers = node.texts("classlabels_strings", ()), node.integers(integers, ())
    if not names and not numbers:
        raise invalid("it names no classes")
    return np.array(names, TEXT) if names else np.array(numbers, INT64)


def best(scores: Value) -> Value:
    return reshape(ArgExtreme("maximum", 1)(scores), scores.shape[:1])


def labelled(labels: Array, places: Value) -> Value:
    return Take(0)(constant(labels), reshape(cast(places, INT64), places.shape[:1]))


def both_classes(first: Value, second: Value) -> Value:
    return Concat(1)(first, second)


def _probit(p: Value) -> Value:
    """By Winitzki's approximation of the inverse error function."""
    x = p * 2 - 1
    log = apply("log", (1 - x) * (x + 1))
    middle = log * 0.5 + 2 / (math.pi * _WINITZKI)
    size = apply("sqrt", apply("sqrt", middle * middle - log / _WINITZKI) - middle) * math.sqrt(2)
    return where(x < 0, -size, size)


def _softmax_of_nonzero(scores: Value) -> Value:
    is_zero, top = apply("abs", scores) < _ZERO, reduce("maximum", scores, [1])
    powers = where(is_zero, 0, apply("exp", scores - top))
    return powers / reduce("add", powers, [1])


def transformed(scores: Value, transform: str) -> Value:
    if transform == "SOFTMAX":
        return Softmax(1)(scores)
    if transform == "SOFTMAX_ZERO":
        return _softmax_of_nonzero(scores)
    if transform == "LOGISTIC":
        return apply("sigmoid", scores)
    return _probit(scores) if transform == "PROBIT" else scores


def regressed(scores: Value, transform: str) -> Value:
    """Of one target, only the probit is taken."""
    return transformed(scores, transform) if scores.shape[1] != 1 or transform == "PROBIT" else scores
