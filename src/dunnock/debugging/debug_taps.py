"""Debug taps: they read the named tensors that a run leaves in memory, without changing its memory plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from dunnock.api.model import Model, module_of, uncached, with_matrices
from dunnock.backends.watching import Watch
from dunnock.ir.dims import Sizes
from dunnock.ir.graph import Graph, copied
from dunnock.ir.module import Module
from dunnock.ir.types import Array, Quantization
from dunnock.ir.values import Label, Value, constant
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.constant_folding import ConstantFolder
from dunnock.runtime.compiled_graph import MemoryPlan
from dunnock.runtime.diagnostics import watch
from dunnock.runtime.instructions import Stage


def seen_as_integers(graph: Graph) -> dict[Value, Value]:
    """A float that is only quantised is seen through its integers, since no plan stores it."""
    uses = graph.use_counts()
    return {node.inputs[0]: node for node in graph.nodes if isinstance(node.op, Quantize) and uses[node.inputs[0]] == 1}


def _private_copy(node: Value, copy: Value) -> Value:
    """A new node even where the inputs are the same, so that no label reaches the model's own graph."""
    private = Value(node.op, copy.inputs, node.type, node.requirements)
    private.origins = node.origins
    return private


def _labelled(module: Module, tensors: Mapping[str, Value], as_stored: bool) -> Module:
    """The module over a copy of its graph, in which `tensors` carry their names."""
    graph = module.graph
    copies = copied([*graph.inputs.values(), *graph.nodes], rule=_private_copy)
    rounded = seen_as_integers(graph)
    for name, value in tensors.items():
        if value in copies and value.inputs:
            value = rounded.get(value, value)
            quantization = value.type.quantization if value.dtype.kind in "iu" and not as_stored else None
            copies[value].labels += (Label(name, (Dequantize(quantization),) if quantization else ()),)
    return replace(module, graph=graph.with_ends(copies), output_keys={})


def as_real(array: Array, quantization: Quantization | None) -> Array:
    if quantization is None or array.dtype.kind not in "iu":
        return array
    return _moved(array, Label("", (Dequantize(quantization),)), Sizes({}))


def _moved(array: Array, label: Label, sizes: Sizes) -> Array:
    value = constant(array.copy())
    for move in label.moves:
        value = sizes.bind(move)(value)
    result = ConstantFolder()(value)
    assert result is not None
    return result


def run_with_taps(
    model: Model,
    inputs: Mapping[str, Any],
    options: Mapping[str, Any],
    tensors: Mapping[str, Value],
    see: Callable[[str, Array], None],
    *,
    as_stored: bool = False,
) -> None:
    """`see` is given the outputs, and those of `tensors` that reach memory: once each, and as real numbers.

    With `as_stored`, those of `tensors` stay the integers that they are.
    """
    source = module_of(model)
    seen = set[str]()
    labelled = Model(_labelled(source, tensors, as_stored)) if source.is_whole else uncached(with_matrices(model))
    session = labelled.compile(**options)

    def watcher(stage: Stage, sizes: Sizes, plan: MemoryPlan) -> Watch:
        def on_tensor(labels: tuple[Label, ...], array: Array) -> None:
            for label in labels:
                if label.name not in seen and label.name not in source.declared_outputs:
                    seen.add(label.name)
                    see(label.name, _moved(array, label, sizes))

        return Watch(on_tensor=on_tensor)

    watch(session, watcher)
    for info, output in zip(model.outputs, session.run(inputs).values()):
        for place, part in enumerate(output) if isinstance(output, list) else ():
            see(f"{info.name}[{place}]", part)
        if output is not None and not isinstance(output, list):
            see(info.name, as_real(output, info.quantization))
