"""Activation functions."""

from __future__ import annotations

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.rules import invalid
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Value, apply, cast, clip, where
from dunnock.ops.functions import activations
from dunnock.ops.functions.numerics import expm1, expm1_below_one, softplus, widened
from dunnock.ops.primitives.movement import reshape


@converts("Relu")
def _relu(node: Node) -> Value:
    return apply("maximum", node.input(), 0)


@converts("LeakyRelu")
def _leaky_relu(node: Node) -> Value:
    return activations.leaky_relu(node.floating(), node.number("alpha", 0.01))


@converts("PRelu")
def _prelu(node: Node) -> Value:
    return activations.leaky_relu(node.input(), node.input(1))


@converts("ThresholdedRelu")
def _thresholded_relu(node: Node) -> Value:
    x = node.floating()
    return where(x > node.number("alpha", 1), x, 0)


@converts("Clip")
def _clip(node: Node) -> Value:
    x = node.input()
    for index, name, function in ((1, "min", "maximum"), (2, "max", "minimum")):
        if node.opset < 11:
            x = apply(function, x, node.number(name)) if node.has(name) else x
        elif (limit := node.optional(index)) is not None:
            if limit.type.size != 1:
                raise invalid(f"its {name} must be one number, but is {limit.type}")
            x = apply(function, x, reshape(limit, ()))
    return x


@converts("Elu")
def _elu(node: Node) -> Value:
    return activations.elu(node.floating(), node.number("alpha", 1))


@converts("Selu")
def _selu(node: Node) -> Value:
    x = node.floating()
    alpha, gamma = node.number("alpha", 1.67326319217681884765625), node.number("gamma", 1.05070102214813232421875)
    return activations.elu(x, alpha) * gamma


@converts("Celu")
def _celu(node: Node) -> Value:
    x, alpha = node.floating(), node.number("alpha", 1)
    return where(x < 0, (expm1_below_one if alpha > 0 else expm1)(x / alpha) * alpha, x)


@converts("HardSigmoid")
def _hard_sigmoid(node: Node) -> Value:
    return clip(node.floating() * node.number("alpha", 0.2) + node.number("beta", 0.5), 0, 1)


@converts("HardSwish")
def _hard_swish(node: Node) -> Value:
    return activations.hard_swish(node.floating())


@converts("Swish")
def _swish(node: Node) -> Value:
    x, alpha = node.floating(), node.number("alpha", 1)
    return x * apply("sigmoid", x if alpha == 1 else x * alpha)


@converts("Gelu")
def _gelu(node: Node) -> Value:
    return activations.gelu(node.floating(), approximate=node.choice("approximate", ("none", "tanh")) == "tanh")


@converts("Softplus")
def _softplus(node: Node) -> Value:
    return softplus(node.floating())


@converts("Softsign")
def _softsign(node: Node) -> Value:
    x = node.floating()
    return x / (apply("abs", x) + 1)


@converts("Mish")
def _mish(node: Node) -> Value:
    # tanh(softplus(x)) with one exponential. Past 20 the ratio is 1, and the square would soon overflow.
    x = node.floating()
    power = apply("exp", apply("minimum", widened(x), 20))
    grown = power * (power + 2)
    return x * cast(grown / (grown + 2), x.dtype)


@converts("Shrink")
def _shrink(node: Node) -> Value:
    given, threshold, bias = node.input(), node.number("lambd", 0.5), node.number("bias", 0)
    x = cast(given, FLOAT32) if given.dtype.kind in "iu" else node.floating()
    shrunk = where(x < -threshold, x + bias, where(x > threshold, x - bias, 0))
    return shrunk if x is given else cast(shrunk, given.dtype)
