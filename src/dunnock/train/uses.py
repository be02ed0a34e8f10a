"""Where each weight of a graph meets the data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from dunnock.ir.graph import Graph
from dunnock.ir.types import kind_of
from dunnock.ir.values import Cast, Constant, Value
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.composites.dropout import Dropout
from dunnock.ops.composites.integer_gemm import IntegerGemm
from dunnock.ops.composites.quantization import Dequantize
from dunnock.ops.composites.shape_assertions import ExpectBroadcast, ExpectShape
from dunnock.ops.control import all_nodes, bodies_of
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Movement
from dunnock.ops.primitives.sources import Input


def readers_of(graph: Graph) -> dict[Value, list[Value]]:
    readers: dict[Value, list[Value]] = defaultdict(list)
    for node in graph.nodes:
        for source in dict.fromkeys(node.inputs):
            readers[source].append(node)
    return readers


def descendants(nodes: Iterable[Value], sources: Iterable[Value]) -> set[Value]:
    """`sources`, and those of `nodes`, which come inputs first, that depend on them."""
    found = set(sources)
    found.update(node for node in nodes if not found.isdisjoint(node.inputs))
    return found


def is_product(node: Value) -> bool:
    return isinstance(node.op, Conv | MatMul | BlockMatMul | IntegerGemm)


def real(value: Value) -> Value:
    """The numbers that a quantised output stands for."""
    return value if value.type.quantization is None else Dequantize(value.type.quantization)(value)


def named_constants(graph: Graph) -> dict[str, Value]:
    return {node.op.name: node for node in graph.nodes if isinstance(node.op, Constant) and node.op.name}


def inner_weights(node: Value) -> set[str]:
    """The names of the weights within a branch or a loop."""
    inner = (each.op for body in bodies_of(node.op) for each in all_nodes(body.graph))
    return {op.name for op in inner if isinstance(op, Constant) and op.name}


def is_float(value: Value) -> bool:
    return kind_of(value.dtype) == "f"


def keeps_values(node: Value) -> bool:
    """Whether it only moves, casts or checks its first input."""
    return isinstance(node.op, Movement | Cast | ExpectShape | ExpectBroadcast | Dropout)


@dataclass(frozen=True)
class Use:
    """`node` depends on the inputs, and reads `operand`, which is made of weights alone."""

    node: Value
    operand: Value
    is_computed: bool
    """Whether arithmetic lies between the weight and `operand`."""


class Uses:
    """`data` holds the nodes that depend on the values of the graph's inputs."""

    def __init__(self, graph: Graph) -> None:
        self.readers = readers_of(graph)
        self.data: set[Value] = set()
        for node in graph.nodes:
            if isinstance(node.op, Input) or not self.data.isdisjoint(node.inputs):
                self.data.add(node)
        self.weights = {name: node for name, node in named_constants(graph).items() if is_float(node)}
        self.by_weight = {name: self._uses_of(node) for name, node in self.weights.items()}

    def data_operands(self, node: Value) -> list[Value]:
        return [source for source in node.inputs if source in self.data]

    def _uses_of(self, weight: Value) -> list[Use]:
        uses = []
        reached = [(weight, False)]
        seen = {weight}
        for operand, is_computed in reached:
            for reader in filter(is_float, self.readers[operand]):
                if reader in self.data:
                    uses.append(Use(reader, operand, is_computed))
                elif reader not in seen:
                    seen.add(reader)
                    reached.append((reader, is_computed or not keeps_values(reader)))
        return uses
