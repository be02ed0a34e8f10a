"""Finds the tensors of two forms of a model that should hold the same numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from dunnock.api.model import Model, module_of
from dunnock.ir.graph import Graph
from dunnock.ir.values import Value, is_call
from dunnock.ops.composites.normalization import BatchNorm
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.primitives.movement import Transpose
from dunnock.ops.primitives.sources import Input
from dunnock.quantization.layers import Readers

_FOLDED_FUNCTIONS = ("add", "subtract", "multiply", "divide", "maximum", "minimum")


def named_tensors(model: Model) -> dict[str, Value]:
    """In order, and without those that follow from the weights alone."""
    if not (source := module_of(model)).is_whole:
        return {}
    places = varying_nodes(source.graph)
    named = source.tensors | source.outputs
    return dict(sorted(((n, value) for n, value in named.items() if value in places), key=lambda item: places[item[1]]))


def varying_nodes(graph: Graph) -> dict[Value, int]:
    """The place of each node that depends on an input."""
    places: dict[Value, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, Input) or any(x in places for x in node.inputs):
            places[node] = len(places)
    return places


def pair_by_name(model: Model, other: Model) -> dict[str, Value]:
    """For each of `model`'s tensors, that of `other` with its name, or else with its node's."""
    theirs = named_tensors(other)
    by_node = {value.origin.name: value for value in theirs.values() if value.origin}
    matches = {
        name: theirs.get(name) or (by_node.get(value.origin.name) if value.origin else None)
        for name, value in named_tensors(model).items()
    }
    return {name: match for name, match in matches.items() if match is not None}


def pair_by_layer(model: Model, other: Model) -> dict[str, Value]:
    """Quantising folds a batch norm into the node before it, and saving splits off a ReLU. Only layers' ends match."""
    theirs = {key: next(iter(ends.values())) for keys, ends in _layers(other) for key in keys}
    pairs: dict[str, Value] = {}
    for keys, ends in _layers(model):
        if (match := next((theirs[key] for key in keys if key in theirs), None)) is not None:
            pairs |= dict.fromkeys(ends, match)
    return pairs


def _layers(model: Model) -> list[tuple[list[str], Mapping[str, Value]]]:
    """For each node with the gains, biases and clamps after it: all its names, and the tensors that hold its result."""
    if not (source := module_of(model)).is_whole:
        return []
    readers = Readers(source.graph)
    varying = varying_nodes(source.graph)
    heads: dict[Value, Value] = {}
    last_changes: dict[Value, Value] = {}
    for node in varying:
        before = [x for x in node.inputs if x in varying]
        follows = len(before) == 1 and readers.only(before[0]) is node
        changes = isinstance(node.op, BatchNorm) or any(is_call(node, function) for function in _FOLDED_FUNCTIONS)
        recodes = isinstance(node.op, Transpose | Quantize | Dequantize)
        heads[node] = heads[before[0]] if follows and (changes or recodes) else node
        if changes or heads[node] is node:
            last_changes[heads[node]] = node
    keys: defaultdict[Value, list[str]] = defaultdict(list)
    ends: defaultdict[Value, dict[str, Value]] = defaultdict(dict)
    for name, value in named_tensors(model).items():
        head = heads[value]
        keys[head] += [value.origin.name, name] if value.origin else [name]
        if value.depth >= last_changes[head].depth:
            ends[head][name] = value
    return [(keys[head], ends[head]) for head in ends]
