"""Activation functions."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from dunnock.api.builder.core import Core
from dunnock.api.builder.tensor import Operand, Result, Tensor
from dunnock.ir.rules import NUMERIC
from dunnock.ir.types import DType, Quantization
from dunnock.ir.values import apply
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.functions import activations
from dunnock.ops.functions.numerics import softplus


def _unit_range(dtype: DType) -> Quantization:
    """From 0 to 1."""
    limits = np.iinfo(dtype)
    if dtype.kind == "i" and dtype.itemsize > 1:
        return Quantization(scale=1 / (limits.max + 1))
    return Quantization(scale=2.0**-limits.bits, zero_point=limits.min)


def _signed_unit_range(dtype: DType) -> Quantization:
    """From -1 to 1."""
    limits = np.iinfo(dtype)
    return Quantization(scale=2.0 ** (1 - limits.bits), zero_point=(limits.min + limits.max + 1) // 2)


def _log_range(dtype: DType) -> Quantization:
    """From -16 to 0."""
    limits = np.iinfo(dtype)
    return Quantization(scale=2.0 ** (4 - limits.bits), zero_point=limits.max)


class Activations(Core):
    def relu(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("relu", lambda v: apply("maximum", v, 0), NUMERIC, result, x=x)

    def softplus(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._smooth("softplus", softplus, x, result)

    def swish(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._smooth("swish", lambda v: v * apply("sigmoid", v), x, result)

    def hard_swish(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._smooth("hard_swish", activations.hard_swish, x, result)

    def hard_sigmoid(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        """clip(x / 6 + 0.5, 0, 1)."""
        return self._smooth("hard_sigmoid", activations.hard_sigmoid, x, result)

    def sigmoid(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        """A quantised result spans 0 to 1 unless told otherwise."""
        with self._call("sigmoid", result) as call:
            return call.finish(apply("sigmoid", call.floating(x)), _unit_range)

    def tanh(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        """A quantised result spans -1 to 1 unless told otherwise."""
        with self._call("tanh", result) as call:
            return call.finish(apply("tanh", call.floating(x)), _signed_unit_range)

    def leaky_relu(self, x: Operand, /, slope: Operand = 0.01, **result: Unpack[Result]) -> Tensor:
        """With a tensor of slopes, which broadcasts, this is PReLU."""
        with self._call("leaky_relu", result) as call:
            value = call.floating(x)
            return call.finish(activations.leaky_relu(value, call.parameter(slope, "slope", value)))

    def elu(self, x: Operand, /, *, alpha: float = 1.0, **result: Unpack[Result]) -> Tensor:
        with self._call("elu", result) as call:
            return call.finish(activations.elu(call.floating(x), call.number("alpha", alpha)))

    def gelu(self, x: Operand, /, *, approximate: bool = False, **result: Unpack[Result]) -> Tensor:
        """By the error function, or if `approximate` by tanh."""
        with self._call("gelu", result) as call:
            return call.finish(activations.gelu(call.floating(x), approximate=call.flag("approximate", approximate)))

    def softmax(self, x: Operand, /, *, axis: int = -1, beta: float = 1.0, **result: Unpack[Result]) -> Tensor:
        """Of `beta * x`. A quantised result spans 0 to 1 unless told otherwise."""
        with self._call("softmax", result) as call:
            value, gain = call.floating(x), call.number("beta", beta)
            return call.finish(Softmax(call.axis(axis, value.rank))(value if gain == 1 else value * gain), _unit_range)

    def log_softmax(self, x: Operand, /, *, axis: int = -1, beta: float = 1.0, **result: Unpack[Result]) -> Tensor:
        """Of `beta * x`. A quantised result spans -16 to 0 unless told otherwise."""
        with self._call("log_softmax", result) as call:
            value, gain = call.floating(x), call.number("beta", beta)
            logits = value if gain == 1 else value * gain
            return call.finish(activations.log_softmax(logits, call.axis(axis, value.rank)), _log_range)
