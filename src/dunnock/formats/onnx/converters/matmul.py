"""Matrix products."""

from __future__ import annotations

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import kind_of
from dunnock.ir.values import Value, cast
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.determinant import determinant
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import broadcast_to, move_axis, reshape


@converts("MatMul")
def _matmul(node: Node) -> Value:
    return matmul(node.input(0), node.input(1))


def _scaled(x: Value, factor: float) -> Value:
    if kind_of(x.dtype) != "f" and not factor.is_integer():
        raise unsupported(f"scaling {x.dtype} by {factor}")
    return x if factor == 1 else x * factor


@converts("Gemm")
def _gemm(node: Node) -> Value:
    a, b, addend = node.input(0), node.input(1), node.optional(2)
    if b.rank != 2 or (a.rank != 2 and node.opset < 29):
        raise invalid(f"{a.type} and {b.type} must both be matrices")
    a, b = (move_axis(x, -1, -2) if node.flag(name) and x.rank > 1 else x for x, name in ((a, "transA"), (b, "transB")))
    product, beta = _scaled(matmul(a, b), node.number("alpha", 1)), node.number("beta", 1)
    if addend is None or beta == 0:
        return product
    # The addend may not enlarge the result; where it could, this adds the check.
    return broadcast_to(product + _scaled(addend, beta), product.shape)


@converts("Det")
def _det(node: Node) -> Value:
    x = node.floating(min_rank=2)
    batch, order = x.shape[:-2], node.pin(x.shape[-1])
    matrices = reshape(expect_shape(widened(x), (*batch, order, order), "input"), (dims.product(batch), order, order))
    return cast(reshape(determinant(matrices), batch), x.dtype)
