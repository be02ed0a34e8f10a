"""Outputs that ZipMap turns into dicts. The graph holds their matrices, and the module their keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx import GraphProto, ModelProto, TensorProto, helper

from dunnock.formats.names import distinct_names
from dunnock.formats.onnx.converters.features import MACHINE_LEARNING
from dunnock.formats.onnx.wiring import Wiring
from dunnock.ir.info import Keys


def map_keys(graph: GraphProto) -> dict[str, Keys]:
    """For each tensor that a ZipMap gives, or that is a copy of one."""
    keys: dict[str, Keys] = {}
    for node in graph.node:
        if (node.domain, node.op_type) == (MACHINE_LEARNING, "ZipMap"):
            for listed in node.attribute:
                if found := tuple(listed.ints) or tuple(name.decode(errors="replace") for name in listed.strings):
                    keys.update(dict.fromkeys(node.output, found))
        elif node.op_type == "Identity" and node.input and node.input[0] in keys:
            keys.update(dict.fromkeys(node.output, keys[node.input[0]]))
    return keys


def write_zip_maps(model: ModelProto, keys: Mapping[str, Keys]) -> None:
    graph = model.graph
    if mapped := [info for info in graph.output if info.name in keys]:
        model.opset_import.add(domain=MACHINE_LEARNING, version=1)
    for info in mapped:
        _, matrix = distinct_names([info.name, info.name], Wiring(graph, frozenset()).defined)
        for names in (names for node in graph.node for names in (node.input, node.output)):
            names[:] = [matrix if name == info.name else name for name in names]
        is_text = isinstance(keys[info.name][0], str)
        labels: dict[str, Any] = {"classlabels_strings" if is_text else "classlabels_int64s": keys[info.name]}
        graph.node.append(helper.make_node("ZipMap", [matrix], [info.name], domain=MACHINE_LEARNING, **labels))
        score = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
        row = helper.make_map_type_proto(TensorProto.STRING if is_text else TensorProto.INT64, score)
        info.type.CopyFrom(helper.make_sequence_type_proto(row))
