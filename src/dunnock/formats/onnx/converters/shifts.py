"""Bit shifts, as products with powers of two."""

from __future__ import annotations

import numpy as np

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.rules import check_kind, check_same_dtype
from dunnock.ir.types import INT32
from dunnock.ir.values import Value, apply, cast, constant
from dunnock.ops.primitives.indexing import Take


@converts("BitShift")
def _bit_shift(node: Node) -> Value:
    x, distance = node.input(0), node.input(1)
    check_kind("iu", input=x.type)
    check_same_dtype(x.type, distance.type)
    node.text("direction")
    width, unsigned = 8 * x.dtype.itemsize, np.dtype(f"u{x.dtype.itemsize}")
    # A distance that is negative or too long finds the last entry. Both a product with 0 and a quotient by it are 0.
    powers = constant([*(1 << bit for bit in range(width)), 0], unsigned)
    power = Take(0)(powers, cast(apply("minimum", cast(distance, unsigned), width), INT32))
    if node.choice("direction", ("LEFT", "RIGHT")) == "LEFT":
        return cast(cast(x, unsigned) * power, x.dtype)
    sign = -cast(x < 0, x.dtype)
    return apply("xor", cast(cast(apply("xor", x, sign), unsigned) / power, x.dtype), sign)
