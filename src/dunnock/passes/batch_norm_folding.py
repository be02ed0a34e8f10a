"""Batch-norm folding: it, and any other constant gain or offset, goes into the weights and bias before it."""

from __future__ import annotations

import numpy as np

from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT32, Array
from dunnock.ir.values import Elementwise, Value, constant, data_of, is_call, scalar_of
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.passes.rewrite import Rewriter
from dunnock.passes.rounding import ARITHMETIC, exact_nodes

_LARGEST_WEIGHT = 2.0**32
_NEGLIGIBLE = 2.0**-100
"""Of a layer's largest weight. Weight decay leaves such weights in real models, and they may underflow."""
_SMOOTH = {*ARITHMETIC, "maximum", "minimum", "exp", "erf", "tanh", "sigmoid"}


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


def _keeps_range(weights: Array, amount: Array, folded: Array) -> bool:
    """Whether the folded weights neither vanish nor bring the product's terms near to overflow."""
    sizes = np.abs(folded)
    if not sizes.max(initial=0) <= _LARGEST_WEIGHT:
        return False
    underflows = (sizes < np.finfo(folded.dtype).smallest_normal) & (amount != 0)
    lost = np.abs(np.broadcast_to(weights, folded.shape)[underflows]).max(initial=0)
    return bool(lost == 0 or lost <= _NEGLIGIBLE * np.abs(weights).max())


def _exact_nodes(graph: Graph) -> set[Value]:
    """The caller, or a later stage of the model, may round an output."""
    return exact_nodes(graph, also_before=graph.outputs.values())


def fold_batch_norm(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)

    def fold(node: Value) -> Value | None:
        if not isinstance(node.op, Elementwise) or node.op.function not in ARITHMETIC:
            return None
        # Narrower floats have too little range to take a gain into their weights.
        if node.dtype not in (np.float32, np.float64) or (outer := _split_constant(node)) is None:
            return None
        function = node.op.function
        (biased, amount) = outer
        product, bias = (_split_constant(biased) if is_call(biased, "add") else None) or (biased, None)
        if not isinstance(product.op, Conv | MatMul) or (weights := data_of(product.inputs[1])) is None:
            return None
        if rewriter.is_shared(biased) or rewriter.is_shared(product) or (function == "add" and bias is None):
            return None
        if function in ("multiply", "divide"):
            folded = node.op.evaluate(weights, amount)
            if not _keeps_range(weights, amount, folded):
                return None
            origins = product.origins + node.origins
            product = product.op(product.inputs[0], constant(folded))
            product.origins = origins
            if bias is None:
                return product
        offset = node.op.evaluate(np.zeros_like(amount) if bias is None else bias, amount)
        return product + constant(offset) if np.isfinite(offset).all() else None

    return rewriter.apply([fold], spared=_exact_nodes(graph))


def multiply_by_reciprocals(graph: Graph) -> Graph:
    """A division costs a dozen products. After a float sum, whose last bit is a matter of order, a product will do."""
    sums = {node for node in graph.nodes if isinstance(node.op, Conv | MatMul) and node.dtype == FLOAT32}
    for node in graph.nodes:
        if isinstance(node.op, Elementwise) and node.op.function in _SMOOTH and not sums.isdisjoint(node.inputs):
            sums.add(node)
    divisions = {node for node in sums if is_call(node, "divide") and _has_plain_divisor(node)}
    if not divisions:
        return graph

    def multiply(node: Value) -> Value | None:
        divisor = data_of(node.inputs[1]) if is_call(node, "divide") else None
        return None if divisor is None else node.inputs[0] * constant(np.asarray(1 / divisor))

    return Rewriter(graph).apply([multiply], spared=(set(graph.nodes) - divisions) | _exact_nodes(graph))


def _has_plain_divisor(node: Value) -> bool:
    divisor = scalar_of(node.inputs[1])
    return divisor is not None and 2.0**-64 < abs(divisor) < 2.0**64
