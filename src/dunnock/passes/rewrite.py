"""The driver that applies rules to a graph, merging equal nodes on the way."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import TypeAlias

from dunnock.ir.errors import DunnockError, Problem, raise_any
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.types import INT8, fingerprint
from dunnock.ir.values import Constant, Label, Op, Value
from dunnock.ops.composites.integer_gemm import SIGN_SHIFT, unflipped
from dunnock.ops.composites.quantization import Dequantize
from dunnock.ops.primitives.lookup import Lookup
from dunnock.ops.primitives.movement import Reshape, Transpose

Rule: TypeAlias = Callable[[Value], Value | None]
"""Gives an equal replacement for a node whose inputs are already rewritten, or None."""

_MOST_COMPARED_BYTES = 64
_SIGNED = Lookup(bytes(byte ^ SIGN_SHIFT for byte in range(256)), INT8)


def _identity(node: Value) -> object:
    if isinstance(node.op, Constant) and node.op.data.nbytes <= _MOST_COMPARED_BYTES:
        return node.type, fingerprint(node.op.data)
    return node.op, node.inputs


def attach_labels(value: Value, labels: Sequence[Label]) -> None:
    """Also to what it only rearranges or recodes, since a later rule may leave nothing else."""
    while True:
        value.labels = tuple(dict.fromkeys([*value.labels, *labels]))
        if isinstance(value.op, Reshape | Transpose | Dequantize):
            move: Op = value.op
            value = value.inputs[0]
        elif (unsigned := unflipped(value)) is not None:
            move, value = _SIGNED, unsigned
        else:
            return
        labels = [Label(label.name, (move, *label.moves)) for label in labels]


class Rewriter:
    """Builds a new graph, and leaves the old one as it was. Nodes that a rule makes are rewritten in their turn."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._old_uses = graph.use_counts()
        self._uses: dict[Value, int] = {}
        self._settled: dict[Value, Value] = {}
        self._distinct: dict[object, Value] = {}
        self._problems: list[Problem] = []

    def is_shared(self, value: Value) -> bool:
        """Whether the node that `value` replaces had several readers."""
        return self._uses.get(value, 1) > 1

    def apply(self, rules: Sequence[Rule], spared: Container[Value] = ()) -> Graph:
        """No rule is tried on the nodes in `spared`."""
        for node in self._graph.nodes:
            if node not in self._settled:
                self._settle(node, () if node in spared else rules)
            result = self._settled[node]
            self._uses[result] = self._uses.get(result, 0) + self._old_uses[node]
        raise_any(self._problems)
        return self._graph.with_outputs({name: self._settled[value] for name, value in self._graph.outputs.items()})

    def _settle(self, old: Value, rules: Sequence[Rule]) -> None:
        node = old.with_inputs(tuple(self._settled[source] for source in old.inputs))
        identity = _identity(node)
        if identity not in self._distinct:
            self._distinct[identity] = self._improve(node, rules)
        result = self._distinct[identity]
        self._settled[old] = self._settled[result] = result
        if old.labels:
            attach_labels(result, old.labels)

    def _improve(self, node: Value, rules: Sequence[Rule]) -> Value:
        try:
            replacement = next(filter(None, (rule(node) for rule in rules)), None)
        except DunnockError as failure:
            self._problems.extend(problem.at(node.origin) for problem in failure.problems)
            return node
        if replacement is None:
            return node
        assert (replacement.dtype, replacement.rank) == (node.dtype, node.rank)
        for fresh in ancestry([replacement], stop=self._settled):
            fresh.origins = fresh.origins or node.origins
            if fresh not in self._settled:
                self._settle(fresh, rules)
        return self._settled[replacement]
