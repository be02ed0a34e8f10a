"""Operators that ONNX dropped in opset 10, and that conversions from Core ML and Caffe still hold."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import helper

from dunnock.formats.onnx.converters.recurrent import activation
from dunnock.formats.onnx.converters.registry import convert, converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.rules import invalid
from dunnock.ir.values import Value, constant
from dunnock.ops.functions.numerics import softplus
from dunnock.ops.primitives.movement import along, narrow
from dunnock.passes.staging import Item

_SLICE_TAKES_INPUTS = 10


@converts("Affine", "ScaledTanh")
def _scaled(node: Node) -> Value:
    settings = {name: node.number(name) for name in ("alpha", "beta") if node.has(name)}
    return activation(node, node.operator, settings)(node.floating())


@converts("ParametricSoftplus")
def _parametric_softplus(node: Node) -> Value:
    return softplus(node.floating() * node.number("beta")) * node.number("alpha")


@converts("Scale")
def _scale(node: Node) -> Value:
    return node.floating() * node.number("scale", 1)


@converts("ImageScaler")
def _image_scaler(node: Node) -> Value:
    x = node.floating(min_rank=4)
    scaled, bias = x * node.number("scale", 1), node.numbers("bias") if node.has("bias") else ()
    if bias and node.pin(x.shape[1]) != len(bias):
        raise invalid(f"it has {len(bias)} biases for {x.type}")
    return scaled + along(constant(bias, x.dtype), 1, x.rank) if bias else scaled


@converts("Crop")
def _crop(node: Node) -> Value:
    """`scale` is the height and the width that are kept."""
    x, border, kept = node.input(min_rank=4), node.integers("border"), node.integers("scale", ())
    if len(border) != 4 or len(kept) not in (0, 2) or min(border + kept) < 0:
        raise invalid(f"it needs four borders and two sizes or none, but has {list(border)} and {list(kept)}")
    left, top, right, bottom = border
    height, width = kept or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return narrow(narrow(x, 2, top, height), 3, left, width)


@converts("DynamicSlice")
def _dynamic_slice(node: Node) -> Sequence[Item]:
    return convert(node.inner(helper.make_node("Slice", [], node.output_names), node.items(0), _SLICE_TAKES_INPUTS))
