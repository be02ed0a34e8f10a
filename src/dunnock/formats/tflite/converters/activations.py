"""Activation functions, alone and fused, and normalisation."""

from __future__ import annotations

from collections.abc import Callable

from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.node import Node
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.values import Value, apply, clip
from dunnock.ops.composites.normalization import Softmax, sum_of_neighbours
from dunnock.ops.functions import activations
from dunnock.ops.primitives.reduction import reduce

_FUSED: dict[str, Callable[[Value], Value]] = {
    "NONE": lambda x: x,
    "RELU": lambda x: apply("maximum", x, 0),
    "RELU_N1_TO_1": lambda x: clip(x, -1, 1),
    "RELU6": lambda x: clip(x, 0, 6),
    "TANH": lambda x: apply("tanh", x),
}
_ALONE = _FUSED | {
    "RELU_0_TO_1": lambda x: clip(x, 0, 1),
    "LOGISTIC": lambda x: apply("sigmoid", x),
    "HARD_SWISH": activations.hard_swish,
    "ELU": lambda x: activations.elu(x, 1),
}
_LEAST_NORM = 1e-6


def cell_activation(node: Node) -> Callable[[Value], Value]:
    return _FUSED[node.choice("fused_activation_function", list(_FUSED))]


def activated(node: Node, x: Value) -> Value:
    """Outside recurrent cells, LiteRT's kernels apply only the activations that are clamps."""
    return _FUSED[node.choice("fused_activation_function", list(_FUSED)[:-1])](x)


def refuse_activation(node: Node) -> None:
    node.choice("fused_activation_function", ["NONE"])


@converts(*_ALONE.keys() - {"NONE"})
def _alone(node: Node) -> Value:
    return _ALONE[node.operator](node.floating())


@converts("LEAKY_RELU")
def _leaky_relu(node: Node) -> Value:
    return activations.leaky_relu(node.floating(), node.option("alpha"))


@converts("PRELU")
def _prelu(node: Node) -> Value:
    return activations.leaky_relu(node.floating(), node.floating(1))


@converts("GELU")
def _gelu(node: Node) -> Value:
    return activations.gelu(node.floating(), approximate=node.option("approximate"))


@converts("SOFTMAX")
def _softmax(node: Node) -> Value:
    x, beta = node.floating(min_rank=1), node.option("beta")
    return Softmax(x.rank - 1)(x if beta == 1 else x * beta)


@converts("LOG_SOFTMAX")
def _log_softmax(node: Node) -> Value:
    x = node.floating(min_rank=1)
    return activations.log_softmax(x, x.rank - 1)


@converts("L2_NORMALIZATION")
def _l2_normalization(node: Node) -> Value:
    refuse_activation(node)
    x = node.floating(min_rank=1)
    return x / apply("maximum", apply("sqrt", reduce("add", x * x, [x.rank - 1])), _LEAST_NORM)


@converts("LOCAL_RESPONSE_NORMALIZATION")
def _local_response_normalization(node: Node) -> Value:
    x, radius = node.floating(rank=4), node.option("radius")
    if radius < 0:
        raise invalid(f"its radius must not be negative, but is {radius}")
    if not isinstance(channels := x.shape[-1], int):
        raise unsupported("a number of channels that follows the input shapes")
    total = sum_of_neighbours(x * x, 2 * min(radius, channels) + 1)
    return x * apply("power", total * node.option("alpha") + node.option("bias"), -node.option("beta"))
