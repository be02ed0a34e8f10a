"""Finds how much of a model is still the TFLite file that it came from.

That part is written as the file's own operators, so that it keeps its kernels, its types and its speed.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from dunnock.formats.tflite.file import ABSENT, File, Operator, Source, Subgraph, Tensor
from dunnock.formats.tflite.importer import walked
from dunnock.formats.tflite.tensors import RESOURCE
from dunnock.formats.tflite.walk import Walk
from dunnock.ir.errors import DunnockError
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.module import Module
from dunnock.ir.types import Array, TensorType, fingerprint
from dunnock.ir.values import Constant, Value
from dunnock.ops.composites.quantization import declared_as
from dunnock.ops.control import Body, bodies_of
from dunnock.ops.primitives.sources import Input


@dataclass(frozen=True)
class Front:
    """`rest` is what the `operators` of `file` leave to compute. `places` are the file's tensors among its inputs."""

    file: File
    operators: tuple[Operator, ...]
    rest: Graph
    places: dict[str, int]
    states: dict[str, Array]
    """Those that `rest` has, with their first values."""


class _Digests:
    """Equal for two values exactly when they are the same operators over the same inputs and constants."""

    def __init__(self, inputs: Collection[Value] = ()) -> None:
        self._known = {value: f"{place} {value.type!r}".encode() for place, value in enumerate(inputs)}

    def __call__(self, root: Value) -> bytes:
        for node in ancestry([root], stop=self._known):
            digest = hashlib.sha256(repr(node.type).encode())
            if isinstance(node.op, Constant):
                digest.update(repr(node.op.name).encode() + fingerprint(node.op.data))
            else:
                digest.update(repr([type(node.op), *map(self._of_body, bodies_of(node.op))]).encode())
                digest.update(b"" if bodies_of(node.op) else repr(node.op).encode())
            digest.update(b"".join(self._known[source] for source in node.inputs))
            self._known[node] = digest.digest()
        return self._known[root]

    @staticmethod
    def _of_body(body: Body) -> list[bytes]:
        return list(map(_Digests(body.inputs), body.outputs))


def _with_data(file: File, changes: Mapping[Tensor, Array]) -> File:
    def changed(subgraph: Subgraph) -> Subgraph:
        tensors = (replace(each, data=changes[each]) if each in changes else each for each in subgraph.tensors)
        return replace(subgraph, tensors=tuple(tensors))

    return replace(file, subgraphs=tuple(map(changed, file.subgraphs)))


def _changed_weights(source: Source, weights: Mapping[str, Array]) -> dict[Tensor, Array]:
    tensors = (tensor for subgraph in source.file.reachable(source.entry.subgraph) for tensor in subgraph.tensors)
    pairs = ((tensor, weights.get(tensor.name)) for tensor in tensors)
    return {
        tensor: new
        for tensor, new in pairs
        if new is not None and (old := tensor.data) is not None and new is not old
        if (old.dtype, old.shape) == (new.dtype, new.shape) and not np.array_equal(old, new)
    }


def _in_other_signatures(source: Source, changes: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    """A converter gives each signature its own tensor for a weight. Those that hold one number are known by name."""

    def is_same(one: Tensor, other: Tensor) -> bool:
        if one.data is None or other.data is None or one.dtype != other.dtype:
            return False
        is_named_alike = one.stored_name.rstrip("0123456789") == other.stored_name.rstrip("0123456789")
        return np.array_equal(one.data, other.data) and (is_named_alike or bool((one.data != one.data.flat[0]).any()))

    own = source.file.reachable_indices(source.entry.subgraph)
    others = (x for index, each in enumerate(source.file.subgraphs) if index not in own for x in each.tensors)
    return {other: new for other in others for tensor, new in changes.items() if is_same(tensor, other)}


def _needed(subgraph: Subgraph, wanted: Collection[int], *, keeps_states: bool) -> tuple[Operator, ...]:
    def has_effect(operator: Operator) -> bool:
        read = (subgraph.tensors[index] for index in operator.inputs if index != ABSENT)
        return bool(operator.subgraphs) or any(x.is_variable or x.dtype == RESOURCE for x in read)

    missing, found = set(wanted), []
    for operator in reversed(subgraph.operators):
        if not missing.isdisjoint(operator.outputs) or (keeps_states and has_effect(operator)):
            missing.update(operator.inputs)
            found.append(operator)
    return tuple(reversed(found))


def front_of(module: Module, source: Source, states: dict[str, Array]) -> Front:
    """The file is read again with the model's weights, and whatever equals one of its tensors is taken from it."""
    changes = _changed_weights(source, module.weights)
    entry, tensors = source.entry, source.file.subgraphs[source.entry.subgraph].tensors
    shapes = {name: tensors[index].shape for name, index in entry.inputs.items()}
    walk = Walk(_with_data(source.file, changes), entry)
    try:
        own = walked(walk, shapes | {name: value.shape for name, value in module.inputs.items()}, {}, [])
    except DunnockError:
        return Front(source.file, (), module.graph, {}, states)

    digest = _Digests()
    shared = {name for name, x in own.inputs.items() if name in module.inputs and module.inputs[name].type == x.type}
    has_its_states = own.states.keys() == states.keys() and all(
        np.array_equal(first, own.states[name])
        and digest(module.graph.outputs[name]) == digest(own.graph.outputs[name])
        for name, first in states.items()
    )
    for keeps_states in (True, False) if has_its_states and states else (False,):
        foreign = {
            x for name, x in own.graph.inputs.items() if name not in shared and not (keeps_states and name in states)
        }
        foreign.update(node for node in ancestry(walk.results.values()) if not foreign.isdisjoint(node.inputs))
        results = {index: value for index, value in walk.results.items() if value not in foreign}
        ends = (module.inputs, module.outputs) if keeps_states else (module.graph.inputs, module.graph.outputs)
        rest, places = _cut(Graph(*ends), results, tensors, entry.outputs, digest)
        if {node for node in rest.nodes if isinstance(node.op, Input)} <= set(rest.inputs.values()):
            break
    places |= {name: entry.inputs[name] for name in shared}
    main = source.file.subgraphs[entry.subgraph]
    operators = _needed(main, places.values(), keeps_states=keeps_states)
    read = {tensors[index] for operator in operators for index in operator.inputs if index != ABSENT}
    followed = {tensor: new for tensor, new in changes.items() if tensor in read or tensor not in tensors}
    file = _with_data(source.file, changes | _in_other_signatures(source, followed))
    return Front(file, operators, rest, places, {} if keeps_states else states)


def _cut(
    graph: Graph, results: Mapping[int, Value], tensors: tuple[Tensor, ...], ends: Mapping[str, int], digest: _Digests
) -> tuple[Graph, dict[str, int]]:
    """The graph after those of its values that are among `results`, each of which becomes an input."""
    by_digest = {
        digest(each): index
        for index, value in results.items()
        for each in (value, declared_as(value, tensors[index].quantization))
    }
    stand_ins = {
        index: Input(f"(tensor {index})", TensorType(value.dtype, value.shape, tensors[index].quantization))()
        for index, value in results.items()
    }
    varying = {node for node in graph.nodes if isinstance(node.op, Input)}
    varying.update(node for node in graph.nodes if not varying.isdisjoint(node.inputs))
    # What follows from constants alone is left to be folded, unless it is an output.
    matched = (node for node in graph.nodes if node in varying and node.inputs and digest(node) in by_digest)
    outputs = graph.mapped(replacements={node: stand_ins[by_digest[digest(node)]] for node in matched}).outputs
    for name, value in graph.outputs.items():
        index = ends.get(name, ABSENT)
        if index in results and digest(value) == digest(declared_as(results[index], tensors[index].quantization)):
            outputs[name] = stand_ins[index]
    read = set(ancestry(outputs.values()))
    inputs = {index: value for index, value in stand_ins.items() if value in read}
    named = {f"(tensor {index})": value for index, value in inputs.items()}
    return Graph(graph.inputs | named, outputs), dict(zip(named, inputs))
