"""Chooses the weights that change in training, and turns them from constants into inputs and back."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dunnock.ir.dims import Sizes
from dunnock.ir.errors import Problem, quoted, raise_any
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.types import FLOAT32, Array, is_half
from dunnock.ir.values import Cast, Constant, Value, cast
from dunnock.ops.composites.normalization import BatchNorm
from dunnock.ops.control import all_nodes, with_replaced
from dunnock.ops.primitives.movement import Reshape, Transpose
from dunnock.ops.primitives.sources import Input
from dunnock.train.names import Names, check_patterns
from dunnock.train.uses import inner_weights, is_float, named_constants, readers_of


@dataclass(frozen=True)
class Variable:
    """A weight as training holds it: after the moves that the importer put behind it, as its kernels want it."""

    name: str
    moves: tuple[tuple[Cast | Reshape | Transpose, tuple[int, ...]], ...]
    """Each with the shape before it."""
    input: Value
    is_statistic: bool
    """Whether no gradient changes it."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.moves[0][1] if self.moves else Sizes({}).shape(self.input.shape)

    def held(self, stored: Array) -> Array:
        for op, _ in self.moves:
            stored = op.evaluate(stored)
        return stored

    def stored(self, held: Array, dtype: np.dtype[np.generic]) -> Array:
        for op, shape in reversed(self.moves):
            held = held.transpose(op.inverse) if isinstance(op, Transpose) else held.reshape(shape)
        return np.array(held, dtype, order="C")


def _moves_of(weight: Value, readers: Mapping[Value, list[Value]]) -> list[Value]:
    chain = [weight]
    while len(readers[chain[-1]]) == 1:
        (reader,) = readers[chain[-1]]
        if not isinstance(reader.op, Reshape | Transpose) and reader.op != Cast(FLOAT32):
            break
        if not all(isinstance(extent, int) for extent in reader.shape):
            break
        chain.append(reader)
    return chain


def chains_of(graph: Graph) -> dict[str, list[Value]]:
    """Each float weight, followed by the moves that are all that reads it."""
    readers = readers_of(graph)
    return {name: _moves_of(node, readers) for name, node in named_constants(graph).items() if is_float(node)}


def variable_of(name: str, chain: list[Value], value: Value, is_statistic: bool = False) -> Variable:
    moves = tuple((after.op, before.shape) for before, after in itertools.pairwise(chain))
    return Variable(name, moves, value, is_statistic)  # type: ignore[arg-type]


def matching_weights(graph: Graph, names: Names, parameters: list[str], patterns: Sequence[str]) -> list[str]:
    """The parameters that match. Any other constant trains only if a pattern is its name in full."""
    check_patterns(patterns)
    statistics = {value for node in graph.nodes if isinstance(node.op, BatchNorm) for value in node.inputs[3:]}
    named = [name for name, chain in chains_of(graph).items() if name in patterns and chain[-1] not in statistics]
    return names.choose(
        patterns,
        list(dict.fromkeys([*parameters, *named])),
        "are no parameters, or that no gradient reaches",
        "name a float constant in full to train it; quantised weights and running statistics do not train",
    )


def _check_outside_bodies(graph: Graph, names: set[str]) -> None:
    raise_any(
        Problem(
            cause=f"it has no gradient, so the weights {quoted(sorted(inside))} within it cannot train",
            remedy="freeze them, by naming only later ones in trainable=",
        ).at(node.origin)
        for node in graph.nodes
        if (inside := names & inner_weights(node))
    )


def lift_variables(graph: Graph, trained: Collection[str], kept: Collection[str] = ()) -> tuple[Graph, list[Variable]]:
    """The `trained` weights, and the statistics of the batch norms among them, as further inputs.

    So are those `kept`, which no step changes.
    """
    _check_outside_bodies(graph, {*trained, *kept})
    chains = chains_of(graph)
    ends = {chains[name][-1] for name in trained}
    norms = [node for node in graph.nodes if isinstance(node.op, BatchNorm)]
    live = {value for norm in norms if not ends.isdisjoint(norm.inputs[1:3]) for value in norm.inputs[3:]}
    variables, copies = [], {}
    for name, chain in chains.items():
        end = chain[-1]
        if end not in ends and end not in live and name not in kept:
            continue
        if is_half(end.dtype):
            # A float32 master copy: most updates are smaller than a 16-bit float's last digit.
            chain.append(Cast(FLOAT32)(end))
        variables.append(variable_of(name, chain, Input(f"weight {name}", chain[-1].type)(), end not in ends))
        copies[end] = cast(variables[-1].input, end.dtype)
    inputs = graph.inputs | {f"weight {variable.name}": variable.input for variable in variables}
    return Graph(inputs, graph.mapped(replacements=copies).outputs), variables


def with_weights(module: Module, weights: Mapping[str, Array]) -> Module:
    constants = {name: Constant(array, name) for name, array in weights.items()}
    old = {node: node.op.name for node in all_nodes(module.graph) if isinstance(node.op, Constant)}
    graph = with_replaced(module.graph, {node: constants[name]() for node, name in old.items() if name in constants})
    arrays = module.weights | {name: op.data for name, op in constants.items()}
    return replace(module, graph=graph, weights=arrays, unset_weights=module.unset_weights - weights.keys())
