"""Chooses the weights that change in training, and turns them from constants into inputs and back."""

from __future__ import annotations

import difflib
import fnmatch
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dunnock.formats.imported import Imported
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import Problem, error, quoted, raise_any
from dunnock.ir.graph import Graph, Value, copied
from dunnock.ir.types import FLOAT32, Array
from dunnock.ops.convolution import Conv
from dunnock.ops.elementwise import Cast, is_call
from dunnock.ops.matmul import MatMul
from dunnock.ops.movement import Reshape, Transpose
from dunnock.ops.normalization import BatchNorm
from dunnock.ops.sources import Constant, Input


@dataclass(frozen=True)
class Variable:
    """A weight as training holds it: after the moves that the importer put behind it, as its kernels want it."""

    name: str
    moves: tuple[tuple[Cast | Reshape | Transpose, tuple[int, ...]], ...]
    """Each with the shape before it."""
    input: Value
    is_statistic: bool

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


def _named(graph: Graph) -> dict[str, Value]:
    return {node.op.name: node for node in graph.nodes if isinstance(node.op, Constant) and node.op.name}


def readers_of(graph: Graph) -> dict[Value, list[Value]]:
    readers: dict[Value, list[Value]] = defaultdict(list)
    for node in graph.nodes:
        for source in dict.fromkeys(node.inputs):
            readers[source].append(node)
    return readers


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
    return {name: _moves_of(node, readers) for name, node in _named(graph).items() if node.dtype.kind == "f"}


def variable_of(name: str, chain: list[Value], value: Value, is_statistic: bool = False) -> Variable:
    moves = tuple((after.op, before.shape) for before, after in itertools.pairwise(chain))
    return Variable(name, moves, value, is_statistic)  # type: ignore[arg-type]


def _is_setting(chain: list[Value], readers: Mapping[Value, list[Value]]) -> bool:
    """One number is a setting, such as an epsilon, unless it is a layer's only weight or only bias."""

    def is_layer(node: Value) -> bool:
        return isinstance(node.op, Conv | MatMul | BatchNorm)

    if chain[0].type.size != 1:
        return False
    used = readers[chain[-1]]
    is_bias = any(is_call(node, "add") and node.shape[-1:] == (1,) and any(map(is_layer, node.inputs)) for node in used)
    return not chain[0].rank or not (is_bias or any(map(is_layer, used)))


def matching(patterns: Sequence[str], candidates: list[str], weights: Mapping[str, Array], unfit: str) -> list[str]:
    """`unfit` says what is amiss with the weights that are no candidates."""
    if isinstance(patterns, str) or not isinstance(patterns, Sequence) or not all(isinstance(p, str) for p in patterns):
        raise error(f"weights are chosen by a list of patterns, not by {patterns!r}", "write it as ['fc.*']")

    def matches(pattern: str, names: Sequence[str]) -> list[str]:
        return [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]

    problems = []
    for pattern in (pattern for pattern in patterns if not matches(pattern, candidates)):
        if fixed := matches(pattern, list(weights)):
            cause = f"the pattern {pattern!r} matches only weights that {unfit}: {quoted(fixed[:5])}"
            remedy = "name float weights that the output depends on; quantised ones and running statistics do not train"
        else:
            near = difflib.get_close_matches(pattern.strip("*"), candidates, 5, cutoff=0)
            cause, remedy = f"the pattern {pattern!r} matches no weight", f"the nearest names are {quoted(near)}"
        problems.append(Problem(cause=cause, remedy=remedy))
    raise_any(problems)
    chosen = {name for pattern in patterns for name in matches(pattern, candidates)}
    return [name for name in candidates if name in chosen]


def lift_variables(
    graph: Graph, weights: Mapping[str, Array], patterns: Sequence[str] | None
) -> tuple[Graph, list[Variable]]:
    """The trainable weights, and the statistics of the batch norms among them, as further inputs."""
    readers, chains = readers_of(graph), chains_of(graph)
    norms = [node for node in graph.nodes if isinstance(node.op, BatchNorm)]
    statistics = {value for norm in norms for value in norm.inputs[3:]}
    candidates = [name for name, chain in chains.items() if chain[-1] not in statistics]
    usual = [name for name in candidates if not _is_setting(chains[name], readers)]
    if patterns is None:
        chosen = usual
    else:
        # A wildcard passes over settings, as the default does. One that is named in full trains.
        allowed = [name for name in candidates if name in usual or name in patterns]
        chosen = matching(patterns, allowed, weights, "no gradient reaches")
    trained = {chains[name][-1] for name in chosen}
    live = {value for norm in norms if not trained.isdisjoint(norm.inputs[1:3]) for value in norm.inputs[3:]}
    variables, copies = [], {}
    for name, chain in chains.items():
        if chain[-1] in trained or chain[-1] in live:
            copies[chain[-1]] = Input(f"weight {name}", chain[-1].type)()
            variables.append(variable_of(name, chain, copies[chain[-1]], chain[-1] in live))
    inputs = graph.inputs | {f"weight {variable.name}": variable.input for variable in variables}
    return Graph(inputs, substituted(graph, copies)), variables


def substituted(graph: Graph, replacements: Mapping[Value, Value]) -> dict[str, Value]:
    """The graph's outputs, with each key of `replacements` giving way to a value of the same type."""
    copies = copied(graph.nodes, replacements)
    return {name: copies[value] for name, value in graph.outputs.items()}


def with_weights(imported: Imported, weights: Mapping[str, Array]) -> Imported:
    constants = {name: Constant(array, name) for name, array in weights.items()}
    fresh = {node: constants[name]() for name, node in _named(imported.graph).items() if name in constants}
    graph = Graph(imported.graph.inputs, substituted(imported.graph, fresh))
    arrays = imported.weights | {name: op.data for name, op in constants.items()}
    return replace(imported, graph=graph, weights=arrays, unset_weights=imported.unset_weights - weights.keys())
