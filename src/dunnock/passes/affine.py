"""Folds constant gains and offsets, batch norm above all, into the weights and bias of the product before them."""

from __future__ import annotations

import numpy as np

from dunnock.ir.graph import Graph, Value
from dunnock.ir.types import Array
from dunnock.ops.convolution import Conv
from dunnock.ops.elementwise import Elementwise, is_call
from dunnock.ops.matmul import MatMul
from dunnock.ops.sources import constant, data_of
from dunnock.passes.rewrite import Rewriter


def _per_channel(value: Value) -> Array | None:
    data = data_of(value)
    if data is None or any(extent != 1 for extent in data.shape[:-1]) or not np.isfinite(data).all():
        return None
    return data.reshape(-1)


def _split_constant(node: Value) -> tuple[Value, Array] | None:
    """The tensor and the per-channel constant that a binary node combines."""
    commutes = is_call(node, "add") or is_call(node, "multiply")
    for tensor, other in (node.inputs, node.inputs[::-1])[: 1 + commutes]:
        if tensor.shape == node.shape and (data := _per_channel(other)) is not None:
            return tensor, data
    return None


def fold_affine(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)

    def fold(node: Value) -> Value | None:
        if not isinstance(node.op, Elementwise) or node.op.function not in ("add", "subtract", "multiply", "divide"):
            return None
        # Narrower floats have too little range to take a gain into their weights.
        if node.dtype not in (np.float32, np.float64) or (outer := _split_constant(node)) is None:
            return None
        function, (biased, amount) = node.op.function, outer
        product, bias = (_split_constant(biased) if is_call(biased, "add") else None) or (biased, None)
        if not isinstance(product.op, Conv | MatMul) or (weights := data_of(product.inputs[1])) is None:
            return None
        if rewriter.is_shared(biased) or rewriter.is_shared(product) or (function == "add" and bias is None):
            return None
        if function in ("multiply", "divide"):
            weights = node.op.evaluate(weights, amount)
            if not np.isfinite(weights).all():
                return None
            origins = product.origins + node.origins
            product = product.op(product.inputs[0], constant(weights))
            product.origins = origins
            if bias is None:
                return product
        return product + constant(node.op.evaluate(np.zeros_like(amount) if bias is None else bias, amount))

    return rewriter.apply([fold])
