"""Simplifies the float part of a graph, so that its layers can be found."""

from __future__ import annotations

from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.module import Module
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Value, constant, data_of, is_call
from dunnock.ops.composites.attention import Attention
from dunnock.ops.composites.dropout import Dropout
from dunnock.ops.composites.integer_gemm import IntegerGemm
from dunnock.ops.composites.normalization import BatchNorm
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.primitives.reduction import Reduce
from dunnock.ops.primitives.sources import Input
from dunnock.passes.idioms import find_idioms
from dunnock.passes.pipeline import optimize
from dunnock.passes.rewrite import Rewriter


def quantized_part(graph: Graph) -> set[Value]:
    """All that leads to a node which is quantised already. It stays as it is."""
    return set(ancestry(node for node in graph.nodes if isinstance(node.op, Quantize | Dequantize | IntegerGemm)))


def prepared(module: Module, *, is_full: bool) -> Graph:
    """With batch norm folded into the weights, attention spelled out, and every other composite whole."""
    module.check_has_weights()
    graph = module.graph
    stand_ins = {
        node: Input(f"({place})", node.type)() for place, node in enumerate(quantized_part(graph)) if node.inputs
    }
    rest = Graph(graph.inputs, graph.mapped(replacements=stand_ins).outputs)
    rest = optimize(rest, lambda node: not isinstance(node.op, Attention | BatchNorm | Dropout))
    if is_full:
        rest = Rewriter(find_idioms(rest)).apply([_as_product])
    return rest.mapped(replacements={new: old for old, new in stand_ins.items()})


def _as_product(node: Value) -> Value | None:
    """A division has no integer kernel. That of a mean is part of the mean's."""
    if not is_call(node, "divide") or node.dtype != FLOAT32 or isinstance(node.inputs[0].op, Reduce):
        return None
    divisor = data_of(node.inputs[1])
    return None if divisor is None or not divisor.all() else node.inputs[0] * constant(1 / divisor, FLOAT32)
