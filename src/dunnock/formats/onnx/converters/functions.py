"""Operators that are converted through the definitions, in simpler operators, that ONNX itself gives them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, defs, helper

from dunnock.formats.onnx.converters.registry import DOMAINS, STANDARD_DOMAINS, convert, converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import TEXT
from dunnock.ir.values import Value, constant, data_of
from dunnock.passes.staging import Item


class _Step(Node):
    """A node of a definition. Its branches and bodies are part of that definition, not of the user's file."""

    def __init__(self, proto: NodeProto, body: _Body, names: ChainMap[str, Item]) -> None:
        if unknown := [name for name in proto.input if name and name not in names]:
            raise unsupported(f"reading {unknown[0]!r} from outside the operator")
        super().__init__(proto, [names.get(name) for name in proto.input], body.opset, body.node._context)
        self._body, self._names = body, names

    def call(self, attribute: str, arguments: Sequence[Item], turn: int = 0) -> list[Item]:
        graph = self.graph(attribute)
        names = self._names.new_child({info.name: item for info, item in zip(graph.input, arguments)})
        names.update(
            (tensor.name, constant(self._context.tensors(tensor, tensor.name))) for tensor in graph.initializer
        )
        self._body.run(graph.node, names)
        return [names[info.name] for info in graph.output]


class _Body:
    def __init__(self, node: Node, opset: int, attributes: Mapping[str, AttributeProto]) -> None:
        self.node, self.opset, self._attributes = node, opset, attributes

    def run(self, steps: Iterable[NodeProto], names: ChainMap[str, Item]) -> None:
        for step in steps:
            if step.op_type not in DOMAINS.get(step.domain, ()):
                raise unsupported(f"this form of the operator, which needs {step.op_type},")
            for name, made in zip(step.output, convert(_Step(self._filled_in(step), self, names))):
                # The definition's constants are no weights of the user's file, so they lose their names.
                data = data_of(made) if step.op_type == "Constant" and isinstance(made, Value) else None
                if name:
                    names[name] = made if data is None else constant(data)

    def _filled_in(self, step: NodeProto) -> NodeProto:
        for attribute in [attribute for attribute in step.attribute if attribute.ref_attr_name]:
            name, given = attribute.name, self._attributes[attribute.ref_attr_name]
            if given.type == AttributeProto.UNDEFINED:
                step.attribute.remove(attribute)
            else:
                attribute.CopyFrom(given)
                attribute.name = name
        return step


def _declared_type(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    shape = [extent if isinstance(extent, int) else None for extent in value.shape]
    dtype = np.dtype(object) if value.dtype == TEXT else value.dtype
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


def _definition(node: Node, schema: Any, inputs: Sequence[Value | None]) -> Any:
    if schema.has_function:
        return schema.function_body
    types = [_declared_type(value).SerializeToString() for value in inputs]
    try:
        body = schema.get_context_dependent_function(node.proto.SerializeToString(), types)
    except (RuntimeError, ValueError):
        body = b""
    if not body:
        raise invalid("its inputs and attributes do not fit together")
    return FunctionProto.FromString(body)


@converts("Attention", "CausalConvWithState", "GroupedMatMul", "LinearAttention", "RotaryEmbedding")
@converts("BlackmanWindow", "HammingWindow", "HannWindow")
@converts("CenterCropPad", "GeGLU", "SwiGLU")
@converts("FlexAttention", domain="ai.onnx.preview")
def _by_definition(node: Node) -> list[Item]:
    domain = "" if node.proto.domain in STANDARD_DOMAINS else node.proto.domain
    if not defs.has(node.operator, node.opset, domain):
        raise invalid(f"the operator does not exist in opset {node.opset}")
    schema: Any = defs.get_schema(node.operator, node.opset, domain)
    for name, declared in schema.attributes.items():
        node.accept(name, declared.type.value)
    attributes = {name: declared.default_value for name, declared in schema.attributes.items()}
    attributes.update((attribute.name, attribute) for attribute in node.proto.attribute)
    inputs = [(node.input if index < schema.min_input else node.optional)(index) for index in range(schema.max_input)]
    function = _definition(node, schema, inputs[: len(node.proto.input)])

    names: ChainMap[str, Item] = ChainMap(dict(zip(function.input, inputs)))
    opset = next((entry.version for entry in function.opset_import if entry.domain in STANDARD_DOMAINS), node.opset)
    _Body(node, opset, attributes).run(function.node, names)
    results: list[Item] = []
    for name, formal in zip(node.output_names, function.output):
        result = names.get(formal) if name else node.input()  # Nothing can read an output that has no name.
        if result is None:
            raise unsupported(f"its output {name!r}, with these inputs,")
        results.append(result)
    return results
