"""The linear models and support vector machines (SVMs) of `ai.onnx.ml`."""

from __future__ import annotations

import itertools

import numpy as np

from dunnock.formats.onnx.converters.features import MACHINE_LEARNING
from dunnock.formats.onnx.converters.predictions import (
    TRANSFORMS,
    best,
    both_classes,
    class_labels,
    floats,
    labelled,
    regressed,
    samples,
    transformed,
)
from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import FLOAT32, Array
from dunnock.ir.values import Value, apply, cast, clip, constant, where
from dunnock.ops.host.coupling import CoupleProbabilities
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import reshape, unsqueeze
from dunnock.ops.primitives.reduction import reduce

_LEAST_PROBABILITY = 1e-7


def _matrix(node: Node, name: str, rows: int) -> Array:
    numbers = floats(node, name)
    if rows < 1 or not numbers.size or numbers.size % rows:
        raise invalid(f"its {numbers.size} {name} do not make {rows} rows")
    return numbers.reshape(rows, -1)


def _linear(node: Node, count: int) -> Value:
    sums, intercepts = (
        matmul(samples(node), constant(_matrix(node, "coefficients", count).T)),
        floats(node, "intercepts"),
    )
    if intercepts.size not in (0, count):
        raise invalid(f"it has {intercepts.size} intercepts for {count} results")
    return sums + constant(intercepts) if intercepts.size else sums


@converts("LinearRegressor", domain=MACHINE_LEARNING)
def _linear_regressor(node: Node) -> Value:
    return regressed(_linear(node, node.positive("targets", 1)), node.choice("post_transform", TRANSFORMS))


@converts("LinearClassifier", domain=MACHINE_LEARNING)
def _linear_classifier(node: Node) -> list[Value]:
    node.ignore("multi_class")
    labels, transform = class_labels(node, "classlabels_ints"), node.choice("post_transform", TRANSFORMS)
    count = floats(node, "intercepts").size or len(labels)
    if (count, len(labels)) != (1, 2) and (count != len(labels) or count == 1):
        raise invalid(f"it has {count} scores for {len(labels)} classes")
    scores = _linear(node, count)
    if count > 1:
        return [labelled(labels, best(scores)), transformed(scores, transform)]
    if transform == "PROBIT":
        raise unsupported("the probit of one score for two classes")
    both = (
        transformed(both_classes(-scores, scores), transform)
        if transform == "LOGISTIC"
        else both_classes(1 - scores, scores)
    )
    return [labelled(labels, scores > 0), both]


def _kernel(node: Node, vectors: Array) -> Value:
    """[sample, support vector]"""
    kind, x = node.choice("kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID")), samples(node)
    gamma, offset, degree = [*floats(node, "kernel_params").tolist(), 0, 0, 0][:3]
    if kind == "RBF":  # By differences, since expanding the square would lose the digits of near points.
        apart = unsqueeze(reshape(x, (x.shape[0], vectors.shape[1])), [1]) - constant(vectors)
        return apply("exp", reshape(reduce("add", apart * apart, [2]), (x.shape[0], len(vectors))) * -gamma)
    products = matmul(x, constant(vectors.T))
    if kind == "LINEAR":
        return products
    scaled = products * gamma + offset
    return apply("tanh", scaled) if kind == "SIGMOID" else apply("power", scaled, degree)


def _without_vectors(node: Node, count: int) -> Value:
    node.ignore("kernel_type", "kernel_params", "support_vectors")
    return matmul(samples(node), constant(_matrix(node, "coefficients", count).T))


def _offsets(node: Node, name: str, count: int) -> Value:
    if (numbers := floats(node, name)).size < count:
        raise invalid(f"its {name} must be {count} numbers, but has {numbers.size}")
    return constant(numbers[:count])


@converts("SVMRegressor", domain=MACHINE_LEARNING)
def _svm_regressor(node: Node) -> Value:
    node.choice("post_transform", ("NONE",))
    if count := node.integer("n_supports", 0):
        sums = matmul(
            _kernel(node, _matrix(node, "support_vectors", count)), constant(_matrix(node, "coefficients", count))
        )
    else:
        sums = _without_vectors(node, 1)
    sums = sums + _offsets(node, "rho", 1)
    return where(sums > 0, constant(1, FLOAT32), -1) if node.flag("one_class") else sums


def _pair_weights(node: Node, counts: tuple[int, ...], pairs: list[tuple[int, int]]) -> Array:
    """[support vector, pair of classes]. A vector has a coefficient against each class but its own."""
    coefficients, owners = _matrix(node, "coefficients", len(counts) - 1), np.repeat(np.arange(len(counts)), counts)
    if coefficients.shape[1] != len(owners):
        raise invalid(f"it has {coefficients.size} coefficients for {len(owners)} support vectors")
    return np.stack([coefficients[j - 1] * (owners == i) + coefficients[i] * (owners == j) for i, j in pairs], 1)


@converts("SVMClassifier", domain=MACHINE_LEARNING)
def _svm_classifier(node: Node) -> list[Value]:
    """One against one: each pair of classes casts a vote."""
    labels, transform = class_labels(node, "classlabels_ints"), node.choice("post_transform", TRANSFORMS)
    counts, pairs = node.integers("vectors_per_class", ()), list(itertools.combinations(range(len(labels)), 2))
    if not sum(counts):
        raise unsupported("this operator without support vectors", "export the model with LinearClassifier")
    if len(counts) != len(labels) or min(counts) < 0:
        raise invalid(f"its vectors_per_class {list(counts)} do not fit its {len(labels)} classes")
    kernel = _kernel(node, _matrix(node, "support_vectors", sum(counts)))
    scores = matmul(kernel, constant(_pair_weights(node, counts, pairs))) + _offsets(node, "rho", len(pairs))
    firsts, seconds = (np.eye(len(labels), dtype=FLOAT32)[list(side)] for side in zip(*pairs))
    votes = matmul(cast(scores > 0, FLOAT32), constant(firsts - seconds)) + constant(seconds.sum(0))
    if floats(node, "prob_a").size:  # Platt scaling.
        odds = scores * _offsets(node, "prob_a", len(pairs)) + _offsets(node, "prob_b", len(pairs))
        scores = CoupleProbabilities(len(labels))(
            clip(apply("sigmoid", -odds), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        )
    elif len(labels) == 2:
        node.choice("post_transform", ("NONE",))
        scores = both_classes(-scores, scores)
    node.ignore("prob_b")
    return [labelled(labels, best(votes)), transformed(scores, transform)]
