"""Lists the nodes of a lowered graph as a subgraph's tensors and operators."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dunnock.formats.tflite.file import ABSENT, Operator, Subgraph, Tensor
from dunnock.formats.tflite.tensors import RESOURCE
from dunnock.formats.tflite.writer.builtin import Builtin, Stored
from dunnock.formats.tflite.writer.stored import copied_as
from dunnock.formats.tflite.writer.versions import options_table, version_of
from dunnock.ir import dims
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.types import Array, TensorType
from dunnock.ir.values import Constant, Value
from dunnock.ops.control import Body, Branch, Loop, Result

_MOST_MERGED_BYTES = 64
"""Passes merge equal constants of this size. Each reader gets its own again, so that they can train apart."""


def _holds_zero_point(type: TensorType) -> bool:
    """A file may state no other."""
    zero_points = np.ravel(type.quantization.zero_point if type.quantization else ())
    return not zero_points.size or bool((zero_points == zero_points.astype(type.dtype)).all())


class Assembly:
    """What the subgraphs of a file share. The new ones are appended to `subgraphs`."""

    def __init__(self, subgraphs: Sequence[Subgraph], taken: Iterable[str], sizes: Mapping[str, int]) -> None:
        self.subgraphs = list(subgraphs)
        self._taken = set(taken)
        self._sizes = sizes

    def fresh(self, stem: str) -> str:
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(len(self._taken))))
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name

    def tensor(self, name: str, type: TensorType, **others: Any) -> Tensor:
        """A file states each shape at one size, which is 1 for a dimension that has no default."""
        sizes = dims.Sizes({name: self._sizes.get(name, 1) for x in type.shape for name in dims.names_in(x)})
        return Tensor(
            name=name,
            stored_name=name,
            dtype=type.dtype,
            shape=tuple(x if isinstance(x, int) else max(sizes(x), 1) for x in type.shape),
            shape_signature=tuple(x if isinstance(x, int) else -1 for x in type.shape),
            quantization=type.quantization if _holds_zero_point(type) else None,
            **others,
        )

    def append(self, subgraph: Subgraph) -> int:
        self.subgraphs.append(subgraph)
        return len(self.subgraphs) - 1

    def append_body(self, body: Body) -> int:
        lister = Lister(self)
        inputs = [lister.input(value, self.fresh("argument")) for value in body.inputs]
        lister.add_nodes(body.graph)
        outputs: list[int] = []
        for value in body.outputs:
            is_taken = lister.place(value) in outputs or not value.inputs
            outputs.append(lister.copy(value) if is_taken and value not in body.inputs else lister.place(value))
        return self.append(lister.subgraph(inputs, outputs))


class Lister:
    """One subgraph, which may begin with another's tensors and operators."""

    def __init__(self, assembly: Assembly, tensors: Sequence[Tensor] = (), operators: Sequence[Operator] = ()) -> None:
        self._assembly = assembly
        self.tensors = list(tensors)
        self.operators = list(operators)
        self.places: dict[Value, int] = {}
        self._results: dict[Value, list[int]] = {}

    def _add(self, name: str, type: TensorType, **others: Any) -> int:
        self.tensors.append(self._assembly.tensor(name, type, **others))
        return len(self.tensors) - 1

    def input(self, value: Value, name: str) -> int:
        self.places[value] = self._add(name, value.type)
        return self.places[value]

    def place(self, value: Value) -> int:
        op = value.op
        if not isinstance(op, Constant | Stored) or (value in self.places and op.data.nbytes > _MOST_MERGED_BYTES):
            return self.places[value]
        blocks = {}
        if isinstance(op, Stored) and (scales := op.block_scales) is not None:
            blocks = {"block_scales": scales, "block_size": op.data.size // scales.size, "is_int4": True}
        self.places[value] = self._add(self._assembly.fresh(op.name or "constant"), value.type, data=op.data, **blocks)
        return self.places[value]

    def operator(self, name: str, inputs: Sequence[int], outputs: Sequence[int], **options: Any) -> None:
        operator = Operator(
            name=name, inputs=tuple(inputs), outputs=tuple(outputs), options_table=options_table(name), options=options
        )
        self.operators.append(replace(operator, version=version_of(operator, self.tensors)))

    def add_nodes(self, graph: Graph) -> None:
        for node in graph.nodes:
            if isinstance(node.op, Result):
                self.places[node] = self._results[node.inputs[0]][node.op.index]
            elif node.inputs:
                self._add_node(node)

    def _add_node(self, node: Value) -> None:
        op, inputs = node.op, list(map(self.place, node.inputs))
        options: dict[str, Any]
        if isinstance(op, Branch):
            name, types = "IF", [value.type for value in op.chosen.outputs]
            bodies = {"then_subgraph_index": op.chosen, "else_subgraph_index": op.otherwise}
            options = {key: self._assembly.append_body(body) for key, body in bodies.items()}
        elif isinstance(op, Loop):
            name, types = "WHILE", [value.type for value in op.body.outputs]
            bodies = {"cond_subgraph_index": op.condition, "body_subgraph_index": op.body}
            options = {key: self._assembly.append_body(body) for key, body in bodies.items()}
        else:
            assert isinstance(op, Builtin), op
            name, types, options = op.name, list(op.results), dict(op.options)
        stem = node.origin.name if node.origin and node.origin.name else name.lower()
        self._results[node] = outputs = [self._add(self._assembly.fresh(stem), type) for type in types]
        self.places[node] = outputs[0]
        if name == "FULLY_CONNECTED" and len(inputs) == 2:
            inputs.append(ABSENT)
        self.operator(name, inputs, outputs, **options)
        if isinstance(op, Builtin) and op.custom_options is not None:
            self.operators[-1] = replace(self.operators[-1], is_custom=True, custom_options=op.custom_options)

    def copy(self, value: Value) -> int:
        """A tensor of its own for an output that is an input, a constant or another output."""
        copy = copied_as(value, value.type.quantization)
        for node in ancestry([copy], stop=[value]):
            if node.inputs:
                self._add_node(node)
        return self.places[copy]

    def handle(self, state: str) -> int:
        place = self._add(self._assembly.fresh(f"{state}_handle"), TensorType(RESOURCE, ()))
        self.operator("VAR_HANDLE", [], [place], container=b"", shared_name=state.encode())
        return place

    def read_states(self, graph: Graph, states: Mapping[str, Array]) -> dict[str, int]:
        """Each is a resource variable, which a subgraph that is called once gives its first value."""
        if not states:
            return {}
        start = Lister(self._assembly)
        for name, first in states.items():
            start.operator(
                "ASSIGN_VARIABLE", [start.handle(name), start.place(Stored(first, graph.inputs[name].type)())], []
            )
        self.operator("CALL_ONCE", [], [], init_subgraph_index=self._assembly.append(start.subgraph([], [])))
        handles = {name: self.handle(name) for name in states}
        for name, handle in handles.items():
            self.operator(
                "READ_VARIABLE", [handle], [self.input(graph.inputs[name], self._assembly.fresh(f"{name}_read"))]
            )
        return handles

    def subgraph(self, inputs: Sequence[int], outputs: Sequence[int], name: str = "") -> Subgraph:
        return Subgraph(
            tensors=tuple(self.tensors),
            operators=tuple(self.operators),
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            name=name,
        )


def without_unused_tensors(subgraph: Subgraph) -> tuple[Subgraph, dict[int, int]]:
    """Also gives the new index of each tensor that is left."""
    touched = (index for each in subgraph.operators for index in (*each.inputs, *each.outputs, *each.intermediates))
    kept = sorted({*subgraph.inputs, *subgraph.outputs, *touched} - {ABSENT})
    moved = {old: new for new, old in enumerate(kept)}

    def each_moved(indices: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(moved.get(index, ABSENT) for index in indices)

    operators = (
        replace(
            x, inputs=each_moved(x.inputs), outputs=each_moved(x.outputs), intermediates=each_moved(x.intermediates)
        )
        for x in subgraph.operators
    )
    tidy = replace(
        subgraph,
        tensors=tuple(subgraph.tensors[index] for index in kept),
        operators=tuple(operators),
        inputs=each_moved(subgraph.inputs),
        outputs=each_moved(subgraph.outputs),
    )
    return tidy, moved
