"""Chooses the GEMMs that take their operands in bfloat16, where a session allows that."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.backends.cpu.lowering.windows import winograd_plan
from dunnock.backends.cpu.target import VectorUnit
from dunnock.ir.graph import Graph
from dunnock.ir.rules import Checker
from dunnock.ir.types import FLOAT32, TensorType, dtype_named
from dunnock.ir.values import Cast, Composite, Value, data_of
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.passes.rewrite import Rewriter

_LEAST_DEPTH = 64
"""A shallower GEMM saves less than rounding its input costs."""
_SPEED = 2
"""An instruction does twice the multiply-adds of a float32 one."""


@dataclass(frozen=True)
class BfloatGemm(Composite):
    """Of a bfloat16 input, by float32 weights that are rounded to bfloat16. It accumulates in float32."""

    product: Conv | MatMul

    def infer(self, check: Checker, x: TensorType, weights: TensorType) -> TensorType:
        return self.product.infer(check, TensorType(FLOAT32, x.shape), weights)

    def decompose(self, x: Value, weights: Value) -> Value:
        return self.product(Cast(FLOAT32)(x), Cast(FLOAT32)(Cast(x.dtype)(weights)))


def narrow_gemms(graph: Graph, unit: VectorUnit) -> Graph:
    def narrow(node: Value) -> Value | None:
        if not isinstance(op := node.op, Conv | MatMul) or node.dtype != FLOAT32:
            return None
        x, weights = node.inputs
        if (data := data_of(weights)) is None or (depth := data.shape[-2]) < _LEAST_DEPTH or depth % 2:
            return None
        if isinstance(op, MatMul):
            is_suited = data.ndim == 2
        else:  # Winograd's method keeps every digit, and on all but small images it is faster still.
            is_suited = op.groups == 1 and winograd_plan(unit, op, node.type, depth, True, _SPEED) is None
        return BfloatGemm(op)(Cast(dtype_named("bfloat16"))(x), weights) if is_suited else None

    return Rewriter(graph).apply([narrow])
