"""Where each weight of a graph meets the data."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from dunnock.ir.graph import Graph
from dunnock.ir.types import kind_of
from dunnock.ir.values import Cast, Constant, Value
from dunnock.ops.composites.dropout import Dropout
from dunnock.ops.composites.shape_assertions import ExpectBroadcast, ExpectShape
from dunnock.ops.control import all_nodes, bodies_of
from dunnock.ops.primitives.movement import Movement
from dunnock.ops.primitives.sources import Input


def readers_of(graph: Graph) -> dict[Value, list[Value]]:
    readers: dict[Value, list[Value]] = defaultdict(list)
    for node in graph.nodes:
        for source in dict.fromkeys(node.inputs):
            readers[source].append(node)
    return readers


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
