"""The words that an `activation` key takes."""

from __future__ import annotations

from collections.abc import Callable

from dunnock.ir.values import Value, apply
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.functions.activations import elu, gelu, leaky_relu
from dunnock.ops.functions.numerics import softplus

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "none": lambda x: x,
    "tanh": lambda x: apply("tanh", x),
    "sigmoid": lambda x: apply("sigmoid", x),
    "relu": lambda x: apply("maximum", x, 0),
    "softmax": lambda x: Softmax(x.rank - 1)(x),
    "leaky_relu": lambda x: leaky_relu(x, 0.01),
    "elu": lambda x: elu(x, 1),
    "selu": lambda x: elu(x, 1.6732632423543772) * 1.0507009873554805,
    "softplus": softplus,
    "mish": lambda x: x * apply("tanh", softplus(x)),
    "swish": lambda x: x * apply("sigmoid", x),
    "gelu": lambda x: gelu(x, approximate=False),
    "tanh_gelu": lambda x: gelu(x, approximate=True),
    "sigmoid_gelu": lambda x: x * apply("sigmoid", x * 1.702),
}
