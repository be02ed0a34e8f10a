"""Layers that compute, and have no weights."""

from __future__ import annotations

import functools

from dunnock.formats.nntrainer import properties as p
from dunnock.formats.nntrainer.layers.activations import ACTIVATIONS
from dunnock.formats.nntrainer.layers.registry import FLOAT_TYPE, MANY, Layer, builds
from dunnock.formats.nntrainer.properties import REQUIRED, Schema
from dunnock.ir.values import Value, apply
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.reduction import mean, reduce

_HINTS: Schema = {
    "inplace": (p.flag, False),
    "inplace_direction": (p.one_of("left", "right", "none"), "none"),
    "print": (p.flag, False),
}


def _elementwise(function: str, layer: Layer) -> Value:
    if any(own not in (first, 1) for other in layer.inputs for first, own in zip(layer.x.shape, other.shape)):
        raise layer.misfit("a second input that broadcasts to the first")
    return apply(function, *layer.inputs)


for _name in ("add", "subtract", "multiply", "divide"):
    builds(_name, _HINTS, inputs=(2, 2))(functools.partial(_elementwise, _name))
for _name in ("sqrt", "sin", "cos", "tan", "negative"):
    builds(_name, _HINTS)(functools.partial(_elementwise, _name))


@builds("pow", {**_HINTS, "exponent": (p.number, 1.0)})
def _pow(layer: Layer) -> Value:
    return apply("power", layer.x, layer["exponent"])


@builds("cast", {**_HINTS, "tensor_dtype": FLOAT_TYPE})
def _cast(layer: Layer) -> Value:
    return layer.x


@builds("addition", _HINTS, inputs=(1, MANY))
def _addition(layer: Layer) -> Value:
    if any(other.shape != layer.x.shape for other in layer.inputs):
        raise layer.misfit("inputs of one shape")
    return functools.reduce(Value.__add__, layer.inputs)


@builds("matmul", _HINTS, inputs=(2, 2))
def _matmul(layer: Layer) -> Value:
    return MatMul()(*layer.inputs)


@builds("reduce_sum", {"axis": (p.axis, REQUIRED)})
def _reduce_sum(layer: Layer) -> Value:
    return reduce("add", layer.x, [layer["axis"]])


@builds("reduce_mean", {"axis": (p.axis, REQUIRED)})
def _reduce_mean(layer: Layer) -> Value:
    return mean(layer.x, [layer["axis"]])


@builds("activation")
def _activation(layer: Layer) -> Value:
    return ACTIVATIONS[layer["activation"]](layer.x)


@builds("dropout", {"dropout_rate": (p.fraction, 0.0)}, inputs=(1, MANY))
def _dropout(layer: Layer) -> list[Value]:
    return [layer.dropout(x, str(number)) for number, x in enumerate(layer.inputs)]
