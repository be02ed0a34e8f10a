"""A graph of `Standard` nodes as the bytes of an ONNX file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from onnx import GraphProto, ModelProto, ValueInfoProto, helper, numpy_helper

from dunnock.formats.onnx.writer.naming import Names, node_names
from dunnock.formats.onnx.writer.standard import LaterOutput, Standard, Weight, is_standard, stored_data
from dunnock.ir.errors import error
from dunnock.ir.graph import Graph, Value
from dunnock.ir.types import Array

OPSET, OPSET_FOR_16_BITS = 18, 21
_IR_VERSIONS = {OPSET: 8, OPSET_FOR_16_BITS: 10}
LARGEST_FILE = 2**31 - 2**24
"""A protocol buffer holds under 2 GiB. This leaves room for the nodes."""


def serialize(graph: Graph, weights: Mapping[str, Array]) -> bytes:
    """All of `weights` are written, even those that no node reads."""
    conversions = [node for node in graph.nodes if is_standard(node, "QuantizeLinear", "DequantizeLinear")]
    opset = OPSET_FOR_16_BITS if any(node.inputs[2].dtype.itemsize == 2 for node in conversions) else OPSET
    model = ModelProto(
        ir_version=_IR_VERSIONS[opset], producer_name="dunnock", opset_import=[helper.make_opsetid("", opset)]
    )
    _GraphWriter(graph, weights, model.graph).write()
    return bytes(model.SerializeToString())


def _declaration(name: str, value: Value) -> ValueInfoProto:
    shape = [extent if isinstance(extent, int) else str(extent) for extent in value.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _contents(data: Array) -> tuple[object, ...]:
    return data.dtype, data.shape, data.tobytes()


class _GraphWriter:
    def __init__(self, graph: Graph, weights: Mapping[str, Array], proto: GraphProto) -> None:
        self._graph, self._proto = graph, proto
        self._fresh = Names([*graph.inputs, *graph.outputs, *weights])
        self._names = {value: name for name, value in graph.inputs.items()}
        self._stored = {name: data for name, data in weights.items() if name and self._is_free_for_weight(name)}
        read = {node.op.name for node in graph.nodes if isinstance(node.op, Weight)}
        # Shapes and scales became attributes on import. Where a node needs the same numbers, they get their names back.
        self._unread: dict[object, list[str]] = defaultdict(list)
        for name, data in self._stored.items():
            if name not in read:
                self._unread[_contents(data)].append(name)

    def _is_free_for_weight(self, name: str) -> bool:
        output = self._graph.outputs.get(name)
        is_that_output = output is not None and isinstance(output.op, Weight) and output.op.name == name
        return name not in self._graph.inputs and (output is None or is_that_output)

    def write(self) -> None:
        graph, proto = self._graph, self._proto
        self._check_ends()
        for name, value in graph.outputs.items():
            if isinstance(value.op, Standard | LaterOutput):
                self._names.setdefault(value, name)
        nodes = [node for node in graph.nodes if isinstance(node.op, Standard)]
        later = {(node.inputs[0], node.op.index): node for node in graph.nodes if isinstance(node.op, LaterOutput)}
        titles = node_names(nodes)
        for node in nodes:
            self._add_node(node, titles[node], later)
        for name, value in graph.outputs.items():
            if (source := self._read(value, name)) != name:
                proto.node.append(helper.make_node("Identity", [source], [name]))
        proto.name = "main"
        proto.input.extend(_declaration(name, value) for name, value in graph.inputs.items())
        proto.output.extend(_declaration(name, value) for name, value in graph.outputs.items())
        self._add_stored()

    def _check_ends(self) -> None:
        inputs, outputs = self._graph.inputs, self._graph.outputs
        clashes = [name for name, value in outputs.items() if inputs.get(name, value) is not value]
        if clashes or "" in inputs or "" in outputs:
            raise error(
                f"ONNX needs a name of its own for each input and output, but they are {[*inputs, *outputs]}",
                "give them distinct names in the original model",
            )

    def _add_node(self, node: Value, title: str, later: Mapping[tuple[Value, int], Value]) -> None:
        assert isinstance(node.op, Standard)
        inputs = [self._read(source, f"{title}_input_{index}") for index, source in enumerate(node.inputs)]
        outputs = []
        for index in range(node.op.outputs):
            value = later.get((node, index)) if index else node
            outputs.append(self._names[value] if value in self._names else self._fresh(f"{title}_output_{index}"))
            if value is not None:
                self._names[value] = outputs[-1]
        attributes = {
            name: helper.np_dtype_to_tensor_dtype(setting) if isinstance(setting, np.dtype) else setting
            for name, setting in node.op.attributes
        }
        self._proto.node.append(helper.make_node(node.op.operator, inputs, outputs, title, **attributes))

    def _read(self, value: Value, spare_name: str) -> str:
        data = stored_data(value)
        if data is None:
            return self._names[value]
        if not isinstance(value.op, Weight) and self._unread and (alike := self._unread.get(_contents(data))):
            self._names[value] = alike.pop(0)
        if value not in self._names:
            wanted = value.op.name if isinstance(value.op, Weight) else spare_name
            held = self._stored.get(wanted) if isinstance(value.op, Weight) else None
            self._names[value] = (
                wanted if held is not None and _contents(held) == _contents(data) else self._fresh(wanted)
            )
            self._stored[self._names[value]] = data
        return self._names[value]

    def _add_stored(self) -> None:
        if (total := sum(data.nbytes for data in self._stored.values())) > LARGEST_FILE:
            raise error(
                f"the model's weights take {total / 1e9:.2f} GB, but one ONNX file holds under 2 GiB",
                "quantise the model, or keep the original file",
            )
        for name, data in self._stored.items():
            self._proto.initializer.append(numpy_helper.from_array(data, name))
