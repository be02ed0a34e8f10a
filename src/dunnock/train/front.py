"""Splits off the frozen front of a model, whose features depend on nothing but each sample."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from dunnock.backends.protocol import Backend
from dunnock.ir import dims
from dunnock.ir.dims import Sizes
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.types import UINT8, Array, TensorType
from dunnock.ir.values import Cast, Value
from dunnock.ops.composites.dropout import Dropout, UniformNoise
from dunnock.ops.composites.quantization import Dequantize
from dunnock.ops.control import Control
from dunnock.ops.primitives.movement import Movement
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.ops.primitives.sources import Input
from dunnock.passes import layout
from dunnock.passes.float16_promotion import promote_float16
from dunnock.passes.rewrite import Rewriter
from dunnock.runtime.binding import Signature
from dunnock.runtime.compiled_graph import CompiledGraph, MemoryUse
from dunnock.runtime.program import Arena, CompiledProgram
from dunnock.train.mixing import mixes_samples, names_in
from dunnock.train.modes import BATCH, Draw
from dunnock.train.step import Data, Objective
from dunnock.train.uses import descendants, is_product

_EXTENTS = "(extents)"
"""An empty tensor whose shape tells the step the open dimensions that it mentions."""

_LEAST_SHARE = 0.25
"""Of the layers. A shorter front saves less than its features cost."""

_RUN_BYTES = 4 << 20
"""A run takes as many samples as keep its activations within this, and so within the cache."""


def _is_layer(node: Value) -> bool:
    return is_product(node) or isinstance(node.op, Recurrence)


def _is_random(node: Value) -> bool:
    return isinstance(node.op, Dropout | UniformNoise | Draw) or (
        isinstance(node.op, Recurrence) and bool(node.op.dropout)
    )


def _cuts(graph: Graph, inputs: Collection[Value]) -> list[Value]:
    """Where the front ends: at tensors with a row for each sample, and before moves and widening."""
    others = [value for value in graph.inputs.values() if value not in inputs]
    changing = descendants(graph.nodes, [*others, *(n for n in graph.nodes if _is_random(n) or mixes_samples(n))])
    front = descendants(graph.nodes, inputs) - changing
    costly = descendants(graph.nodes, (node for node in front if _is_layer(node)))
    read, cuts = set(graph.outputs.values()), []
    for node in reversed(graph.nodes):
        if node in changing:
            read.update(node.inputs)
        elif node in front and node in read:
            has_rows = node.shape[:1] == (dims.symbol(BATCH),) and BATCH not in dims.names_in(
                dims.product(node.shape[1:])
            )
            is_cheap = isinstance(node.op, Movement | Dequantize | Cast) and len(node.inputs) == 1
            is_cheap = is_cheap and node.inputs[0].type.size == node.type.size
            if node in inputs or (has_rows and node in costly and not is_cheap):
                cuts.append(node)
            else:
                read.update(node.inputs)
    return cuts[::-1]


def split_front(objective: Objective, names: Collection[str], most_bytes: int | None) -> tuple[Graph, Objective] | None:
    """The front, which takes the data in `names`, and the objective over its outputs.

    None where the front is short, or where one sample's features may exceed `most_bytes`.
    """
    if any(isinstance(node.op, Control) for node in objective.graph.nodes):
        return None
    graph = promote_float16(objective.graph, casts_round=False)
    graph = Rewriter(graph).apply(layout.RULES) if any(map(_is_layer, graph.nodes)) else graph
    inputs = {name: graph.inputs[name] for name in names}
    cuts = _cuts(graph, set(inputs.values()))
    layers = sum(map(_is_layer, ancestry(cuts)))
    if not layers or layers < _LEAST_SHARE * sum(map(_is_layer, graph.nodes)):
        return None
    size = dims.substitute(sum(cut.type.nbytes for cut in cuts), {BATCH: 1})
    if most_bytes is not None and dims.bounds(size)[1] > most_bytes:
        return None
    features = {f"(feature {number})": cut for number, cut in enumerate(cuts)}
    given = {name: Input(name, cut.type)() for name, cut in features.items()}
    rest = Graph(given, graph.mapped(replacements=dict(zip(cuts, given.values()))).outputs)
    mentioned = set().union(*(names_in(node.op) for node in rest.nodes))
    open = [name for name in Signature({name: x.type for name, x in inputs.items()}).names if name in mentioned]
    extents = Input(_EXTENTS, TensorType(UINT8, (*map(dims.symbol, dict.fromkeys([BATCH, *open])), 0)))()
    kept = {name: value for name, value in graph.inputs.items() if name not in names}
    data = (_EXTENTS, *given, *(name for name in objective.data if name not in names))
    step = replace(objective, graph=Graph({_EXTENTS: extents} | given | kept, rest.outputs), data=data)
    return Graph(inputs, features), step


class Front:
    """Runs what `split_front` gave."""

    def __init__(self, graph: Graph, step: Objective, backends: Sequence[Backend], arena: Arena) -> None:
        self._signature = Signature({name: value.type for name, value in graph.inputs.items()})
        self._types = {name: value.type for name, value in graph.outputs.items()}
        self._extents = step.graph.inputs[_EXTENTS].shape
        self._compiled = CompiledGraph(graph, backends)
        self._program = CompiledProgram(self._compiled, arena)
        self._run_length = 0

    @property
    def inputs(self) -> Collection[str]:
        return self._signature.inputs.keys()

    def _one_run(self, sizes: Sizes) -> Sizes:
        single = self._compiled.plan(Sizes({**sizes.symbols, BATCH: 1})).memory.activations
        count = min(max(_RUN_BYTES // max(single, 1), 1), sizes.symbols[BATCH])
        return Sizes({**sizes.symbols, BATCH: count})

    def memory(self, sizes: Sizes) -> tuple[MemoryUse, int]:
        """Also the bytes of a batch's features."""
        features = sum(sizes(type.nbytes) for type in self._types.values())
        return self._compiled.plan(self._one_run(sizes)).memory, features

    def __call__(self, data: Data, batch_size: int) -> dict[str, Array]:
        """The data as the step takes it."""
        arrays = [data[name] for name in self.inputs]
        sizes = self._sizes(arrays)
        self._run_length = self._run_length or self._one_run(Sizes({**sizes.symbols, BATCH: batch_size})).symbols[BATCH]
        features = [np.empty(sizes.shape(type.shape), type.dtype) for type in self._types.values()]
        for start in range(0, len(arrays[0]), self._run_length):
            rows = slice(start, start + self._run_length)
            self._run([array[rows] for array in arrays], [feature[rows] for feature in features])
        labels = {name: array for name, array in data.items() if name not in self.inputs}
        return {_EXTENTS: np.empty(sizes.shape(self._extents), UINT8)} | dict(zip(self._types, features)) | labels

    def _sizes(self, arrays: Sequence[Array]) -> Sizes:
        return self._signature.sizes({name: array.shape for name, array in zip(self.inputs, arrays)})

    def _run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        key = tuple(array.shape for array in inputs)
        self._program.run(inputs, key, lambda: self._sizes(inputs), lambda number, *_: outputs[number])
