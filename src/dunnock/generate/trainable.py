"""The graph that trains: whole sequences at once, with no cache, and logits for every token."""

from __future__ import annotations

from collections import Counter

from dunnock.generate.description import Blocks, Description, Matrix
from dunnock.generate.layers import Layers, check_inputs
from dunnock.generate.matrices import in_halves
from dunnock.ir import dims
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.types import INT64, Array, TensorType
from dunnock.ir.values import Constant, Value, apply
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import move_axis, transpose, unsqueeze
from dunnock.ops.primitives.sources import Input, Iota


class _Whole(Layers):
    def __init__(self, description: Description, bits: int | None) -> None:
        self.tokens = Input("tokens", TensorType(INT64, (dims.symbol("batch"), dims.symbol("length"))))()
        self.constants: dict[str, Constant] = {}
        self._nodes: dict[str, Value] = {}
        positions = Iota(self.tokens.shape[1])()
        mask = apply("less_equal", positions, unsqueeze(positions, [1]))
        super().__init__(description, bits, self.tokens, positions, mask)

    def _weight(self, array: Array, name: str) -> Value:
        if name not in self._nodes:
            self.constants[name] = Constant(array, name)
            self._nodes[name] = self.constants[name]()
        return self._nodes[name]

    def _products(self, x: Value, matrices: dict[str, Matrix]) -> list[Value]:
        return [self._product(x, matrix, name) for name, matrix in matrices.items()]

    def _product(self, x: Value, matrix: Matrix, name: str) -> Value:
        if not isinstance(matrix, Blocks):
            return MatMul()(x, transpose(self._weight(matrix, f"{name}.weight"), (1, 0)))
        check_inputs(x, matrix)
        return BlockMatMul(*matrix[:3])(x, *self._blocks(matrix, name))

    def _seen(self, layer: str, key: Value, value: Value) -> tuple[Value, Value]:
        return move_axis(key, -2, -3), move_axis(value, -2, -3)


def trainable_module(description: Description, bits: int | None) -> Module:
    whole = _Whole(in_halves(description), bits)
    graph = Graph({"tokens": whole.tokens}, {"logits": whole.logits()})
    layers = dict.fromkeys((origin.name, origin.operator) for node in graph.nodes for origin in node.origins)
    weights = {name: op.data for name, op in whole.constants.items()}
    return Module(graph, weights, dict(Counter(operator for _, operator in layers)))
