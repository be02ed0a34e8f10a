"""Turns float operators between `Dequantize` and `Quantize` into integer arithmetic.

This is no optimisation: it runs for every back end, and defines the results. What it leaves is exact integer work and
single float32 operations, so the bytes are the same everywhere.
"""

from __future__ import annotations

from dunnock.ir.graph import Graph
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.passes import algebra
from dunnock.passes.quantized import reading, writing
from dunnock.passes.rewrite import Rewriter


def settle_quantization(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Quantize | Dequantize) for node in graph.nodes):
        return graph
    return Rewriter(graph).apply([algebra.fold_constants, algebra.drop_no_ops, *reading.RULES, writing.lower_quantize])
