"""A model's middle tensors, by name."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import replace

from dunnock.ir.errors import Problem, error, quoted, raise_any
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.metadata import without_output_entries
from dunnock.ir.module import Module
from dunnock.ir.types import Array
from dunnock.ir.values import Constant, Value
from dunnock.ops.composites.attention import Attention
from dunnock.ops.composites.int4 import Int4MatMul
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.sources import Input
from dunnock.passes.staging import Staged


def tensor_names(source: Module | Staged) -> list[str]:
    return list(
        dict.fromkeys([*(source.tensors if isinstance(source, Module) else source.tensor_names), *source.outputs])
    )


def with_outputs(source: Module | Staged, names: Sequence[str]) -> Module | Staged:
    if (
        isinstance(names, str)
        or not isinstance(names, Sequence)
        or not names
        or not all(isinstance(n, str) for n in names)
    ):
        raise error(f"the outputs must be a list of one or more names, but are {names!r}", "write it as ['conv1']")
    known = dict.fromkeys(tensor_names(source))
    if isinstance(source, Module):
        by_node = {value.origin.name: value for value in reversed(source.tensors.values()) if value.origin}
        values = by_node | source.inputs | source.tensors | source.outputs
        known = dict.fromkeys(values)
    raise_any(
        Problem(
            cause=f"the model computes no tensor {name!r}",
            remedy=f"the nearest names are {quoted(difflib.get_close_matches(name, known, cutoff=0))}",
        )
        for name in names
        if name not in known
    )
    if not isinstance(source, Module):
        staged = source.with_outputs(list(dict.fromkeys(names)))
        if source.outputs.keys().isdisjoint(names):
            staged.metadata = without_output_entries(source.metadata, [end.shape for end in source.outputs.values()])
        return staged
    chosen = {name: values[name] for name in names}
    graph = source.graph.with_outputs(chosen | {name: source.graph.outputs[name] for name in source.states})
    # Weights of the part that is cut off must not reach a saved file.
    read = _weights_read(graph)
    cut_off = _weights_read(source.graph).keys() - read.keys()
    weights = {name: data for name, data in source.weights.items() if name not in cut_off}
    weights |= {name: data for name, data in read.items() if name not in weights}
    metadata = source.metadata
    if not _keeps_an_answer(source, set(chosen.values())):
        metadata = source.without_output_descriptions().metadata
    return replace(source, graph=graph, weights=weights, metadata=metadata).as_read(source.tensors)


def _weights_read(graph: Graph) -> dict[str, Array]:
    return {node.op.name: node.op.data for node in graph.nodes if isinstance(node.op, Constant) and node.op.name}


def _keeps_an_answer(source: Module, chosen: set[Value]) -> bool:
    """Whether an old output is chosen, or what it is made from after its last layer, such as a softmax's logits."""
    for output in source.outputs.values():
        tail = ancestry([output], stop=chosen)
        if not any(isinstance(node.op, Input | Attention | Conv | MatMul | Int4MatMul) for node in tail):
            return True
    return False
