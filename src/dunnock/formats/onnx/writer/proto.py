"""A graph of `Standard` nodes as an ONNX file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, ValueInfoProto, helper

from dunnock.formats.onnx.passthrough import Draft, hollow
from dunnock.formats.onnx.writer.naming import Names, node_names, stem_of
from dunnock.formats.onnx.writer.narrow import CAST_FROM_OPSET_21
from dunnock.formats.onnx.writer.standard import Absent, LaterOutput, Standard, Subgraph, Weight, stored_data
from dunnock.ir.errors import error
from dunnock.ir.graph import Graph
from dunnock.ir.types import Array
from dunnock.ir.values import Value

OPSET = 18
OPSET_FOR_NEWER_TYPES = 21
_IR_VERSIONS = {OPSET: 8, OPSET_FOR_NEWER_TYPES: 10}


def drafted(graph: Graph, weights: Mapping[str, Array], defaults: Mapping[str, Array]) -> Draft:
    """All of `weights` are written, even those that no node reads. `defaults` are for inputs that need not be fed."""
    inputs, outputs = graph.inputs, graph.outputs
    if any(inputs.get(name, value) is not value for name, value in outputs.items()) or "" in {*inputs, *outputs}:
        raise error(
            f"ONNX needs a name of its own for each input and output, but they are {[*inputs, *outputs]}",
            "give them distinct names in the original model",
        )
    file, model = _File(graph, weights), ModelProto(producer_name="dunnock")
    _GraphWriter(file, graph, list(inputs), list(outputs)).write(model.graph, "main")
    stored = file.stored | dict(defaults)
    if any(data.dtype.name in CAST_FROM_OPSET_21 for data in stored.values()):
        file.opset = OPSET_FOR_NEWER_TYPES
    for place, name in enumerate(stored):
        hollow(model.graph.initializer.add(name=name), place)
    model.ir_version = _IR_VERSIONS[file.opset]
    model.opset_import.append(helper.make_opsetid("", file.opset))
    return Draft(model, list(stored.values()))


def _declaration(name: str, value: Value) -> ValueInfoProto:
    shape = [extent if isinstance(extent, int) else str(extent) for extent in value.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _contents(data: Array) -> tuple[object, ...]:
    return data.dtype, data.shape, data.tobytes()


class _File:
    """What the main graph shares with its subgraphs: the names of tensors, the constants and the opset."""

    def __init__(self, graph: Graph, weights: Mapping[str, Array]) -> None:
        self.opset = OPSET
        self.fresh = Names([*graph.inputs, *graph.outputs, *weights])
        computed = {name for name, x in graph.outputs.items() if not isinstance(x.op, Weight) or x.op.name != name}
        self.stored = {name: data for name, data in weights.items() if name not in {"", *graph.inputs, *computed}}
        self._names: dict[Value, str] = {}
        # Shapes and scales became attributes on import. Where a node needs the same numbers, they get their names back.
        read = {node.op.name for node in graph.nodes if isinstance(node.op, Weight)}
        self._unread: dict[object, list[str]] = defaultdict(list)
        for name in (name for name in self.stored if name not in read):
            self._unread[_contents(self.stored[name])].append(name)

    def store(self, value: Value, data: Array, spare_name: str) -> str:
        if isinstance(value.op, Weight):
            held, spare_name = self.stored.get(value.op.name), value.op.name
            if held is data or (held is not None and _contents(held) == _contents(data)):
                return value.op.name
        elif self._unread and (alike := self._unread.get(_contents(data))):
            self._names[value] = alike.pop(0)
        if value not in self._names:
            self._names[value] = self.fresh(spare_name)
            self.stored[self._names[value]] = data
        return self._names[value]


class _GraphWriter:
    """`inputs` and `outputs` are the names that the graph's ends have in the file."""

    def __init__(self, file: _File, graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._file = file
        self._inputs, self._outputs = (
            list(zip(inputs, graph.inputs.values())),
            list(zip(outputs, graph.outputs.values())),
        )
        self._nodes = [node for node in graph.nodes if isinstance(node.op, Standard)]
        self._later = {(x.inputs[0], x.op.index): x for x in graph.nodes if isinstance(x.op, LaterOutput)}
        self._names = {value: name for name, value in self._inputs}
        for name, value in self._outputs:
            if isinstance(value.op, Standard | LaterOutput):
                self._names.setdefault(value, name)

    def write(self, proto: GraphProto, title: str, captured: int = 0) -> None:
        titles = node_names(self._nodes)
        for node in self._nodes:
            self._add_node(proto, node, titles[node])
        for name, value in self._outputs:
            if (source := self._read(value, name)) != name:
                proto.node.append(helper.make_node("Identity", [source], [name]))
        proto.name = title
        proto.input.extend(_declaration(name, value) for name, value in self._inputs[: len(self._inputs) - captured])
        proto.output.extend(_declaration(name, value) for name, value in self._outputs)

    def _read(self, value: Value, spare_name: str) -> str:
        if isinstance(value.op, Absent):
            return ""
        data = stored_data(value)
        return self._names[value] if data is None else self._file.store(value, data, spare_name)

    def _add_node(self, proto: GraphProto, node: Value, title: str) -> None:
        op = node.op
        assert isinstance(op, Standard)
        stem = stem_of(title, op.operator)
        inputs = [self._read(source, f"{stem}_input_{index}") for index, source in enumerate(node.inputs)]
        outputs = []
        for index in range(op.outputs):
            value = self._later.get((node, index)) if index else node
            outputs.append(self._names[value] if value in self._names else self._file.fresh(f"{stem}_output_{index}"))
            if value is not None:
                self._names[value] = outputs[-1]
        attributes = {name: self._attribute(name, setting, inputs) for name, setting in op.attributes}
        if op.operator in ("QuantizeLinear", "DequantizeLinear") and node.inputs[-1].dtype.itemsize == 2:
            self._file.opset = OPSET_FOR_NEWER_TYPES
        captured = max((setting.captured for _, setting in op.attributes if isinstance(setting, Subgraph)), default=0)
        listed = inputs[: len(inputs) - captured]
        proto.node.append(helper.make_node(op.operator, listed, outputs, title, **attributes))

    def _attribute(self, name: str, setting: Any, node_inputs: Sequence[str]) -> Any:
        if isinstance(setting, np.dtype):
            return helper.np_dtype_to_tensor_dtype(setting)
        if not isinstance(setting, Subgraph):
            return setting
        graph, proto = setting.graph, GraphProto()
        inputs, outputs = ([self._file.fresh(f"{name}_{key}") for key in end] for end in (graph.inputs, graph.outputs))
        if setting.captured:
            inputs[-setting.captured :] = node_inputs[-setting.captured :]
        _GraphWriter(self._file, graph, inputs, outputs).write(proto, name, setting.captured)
        return proto
