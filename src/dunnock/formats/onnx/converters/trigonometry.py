"""The inverse trigonometric and hyperbolic functions."""

from __future__ import annotations

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.graph import Value
from dunnock.ops.elementwise import apply, cast
from dunnock.ops.numerics import widened


@converts("Acos", "Acosh", "Asin", "Asinh", "Atan")
def _inverse(node: Node) -> Value:
    x = node.floating()
    return cast(apply(node.operator.lower(), widened(x)), x.dtype)
