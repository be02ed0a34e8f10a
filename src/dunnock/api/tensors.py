"""A model's middle tensors, by name."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import replace

from dunnock.ir.errors import Problem, error, quoted, raise_any
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.module import Module
from dunnock.ir.types import Array
from dunnock.ir.values import Constant, Value
from dunnock.ops.composites.attention import Attention
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.control import all_nodes
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.sources import Input


def with_outputs(module: Module, names: Sequence[str]) -> Module:
    """The module cut at these tensors. It keeps its states, and only the weights that what is left reads."""
    if (
        isinstance(names, str)
        or not isinstance(names, Sequence)
        or not names
        or not all(isinstance(n, str) for n in names)
    ):
        raise error(f"the outputs must be a list of one or more names, but are {names!r}", "write it as ['conv1']")
    values = _values_by_name(module) if module.is_whole else {}
    known = list(values) or module.tensor_names
    raise_any(
        Problem(
            cause=f"the model computes no tensor {name!r}",
            remedy=f"the nearest names are {quoted(difflib.get_close_matches(name, known, cutoff=0))}",
        )
        for name in names
        if name not in known
    )
    if not module.is_whole:
        return _cut_file(module, list(dict.fromkeys(names)))
    chosen = {name: values[name] for name in names}
    if taken := [name for name in names if name in module.states]:
        raise error(f"{quoted(taken)} is the name of a state, and cannot be an output's too", "choose another tensor")
    graph = module.graph.with_outputs(chosen | {name: module.graph.outputs[name] for name in module.states})
    described = module if _keeps_an_answer(module, set(chosen.values())) else module.without_output_descriptions()
    weights = module.weights | {name: data for name, data in _weights_read(graph).items() if name not in module.weights}
    cut = replace(module, graph=graph, weights=weights, metadata=described.metadata)
    return without_unread_weights(cut.as_read(module.tensors), module)


def _values_by_name(module: Module) -> dict[str, Value]:
    by_node = {value.origin.name: value for value in reversed(module.tensors.values()) if value.origin}
    return by_node | module.inputs | module.tensors | module.outputs


def _cut_file(module: Module, names: Sequence[str]) -> Module:
    """An open graph is imported again as far as these tensors, and what is left of it may be whole."""
    from dunnock.formats.onnx import editing, importer

    if module.declared_outputs.keys().isdisjoint(names):
        module = module.relabelled(metadata=module.without_output_descriptions().metadata)
    return without_unread_weights(importer.edited(module, editing.set_outputs, names), module)


def without_unread_weights(module: Module, before: Module) -> Module:
    """Weights of a part that is cut off, or of a branch that is never taken, must not reach a saved file.

    Those that `before` holds though no node reads them, such as scales and shapes, stay.
    """
    if not module.is_whole:
        return module
    kept = set(_weights_read(module.graph))
    if before.is_whole:
        kept |= before.weights.keys() - _weights_read(before.graph).keys()
    return module.relabelled(weights={name: data for name, data in module.weights.items() if name in kept})


def _weights_read(graph: Graph) -> dict[str, Array]:
    return {node.op.name: node.op.data for node in all_nodes(graph) if isinstance(node.op, Constant) and node.op.name}


def _keeps_an_answer(module: Module, chosen: set[Value]) -> bool:
    """Whether an old output is chosen, or what it is made from after its last layer, such as a softmax's logits."""
    for output in module.outputs.values():
        tail = ancestry([output], stop=chosen)
        if not any(isinstance(node.op, Input | Attention | Conv | MatMul | BlockMatMul) for node in tail):
            return True
    return False
