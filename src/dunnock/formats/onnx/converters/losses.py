"""Classification losses. ONNX's own definitions of them would take a negative label for one counted from the end."""

from __future__ import annotations

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.rules import check_kind, with_extent
from dunnock.ir.types import INT64
from dunnock.ir.values import Value, apply, as_value, cast, constant, where
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.activations import log_softmax
from dunnock.ops.functions.gathering import from_start, take_along
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import broadcast_to, reshape, unsqueeze
from dunnock.ops.primitives.reduction import reduce


def _loss(node: Node, log_chances: Value) -> Value:
    shape, classes, axes = with_extent(log_chances.shape, 1), log_chances.shape[1], range(log_chances.rank - 1)
    check_kind("i", labels=node.input(1).type)
    labels = cast(expect_shape(node.input(1), shape, "labels"), INT64)
    is_ignored = apply("equal", labels, node.integer("ignore_index")) if node.has("ignore_index") else constant(False)
    labels = from_start(where(is_ignored, 0, labels), classes)
    weights = as_value(1, log_chances.dtype)
    if (given := node.optional(2)) is not None:
        weights = Take(0)(widened(expect_shape(given, [classes], "weights")), labels)
    losses = where(is_ignored, 0, -reshape(take_along(log_chances, unsqueeze(labels, [1]), 1), shape) * weights)
    reduction = node.choice("reduction", ("mean", "sum", "none"))
    if reduction == "none":
        return losses
    total = reduce("add", losses, axes)
    if reduction == "mean":
        total = total / reduce("add", broadcast_to(where(is_ignored, 0, weights), shape), axes)
    return reshape(total, ())


@converts("NegativeLogLikelihoodLoss")
def _negative_log_likelihood(node: Node) -> Value:
    x = node.floating(min_rank=2)
    return cast(_loss(node, widened(x)), x.dtype)


@converts("SoftmaxCrossEntropyLoss")
def _softmax_cross_entropy(node: Node) -> list[Value]:
    x = node.floating(min_rank=2)
    log_chances = log_softmax(widened(x), 1)
    return [cast(_loss(node, log_chances), x.dtype), cast(log_chances, x.dtype)]
