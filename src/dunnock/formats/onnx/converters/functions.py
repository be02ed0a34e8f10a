"""Operators that are converted through the definitions, in simpler operators, that ONNX itself gives them."""

from __future__ import annotations

from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, defs, helper

from dunnock.formats.onnx.converters.registry import CONVERTERS, convert, converts
from dunnock.formats.onnx.node import Node
from dunnock.formats.problems import unsupported
from dunnock.ir.graph import Value
from dunnock.ops.base import invalid
from dunnock.ops.sources import Constant, constant


def _declared_type(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    shape = [extent if isinstance(extent, int) else None for extent in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _definition(node: Node, schema: Any, inputs: list[Value | None]) -> Any:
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


def _fill_in_attributes(step: NodeProto, attributes: dict[str, AttributeProto]) -> None:
    for attribute in step.attribute:
        if attribute.ref_attr_name:
            name = attribute.name
            attribute.CopyFrom(attributes[attribute.ref_attr_name])
            attribute.name = name


@converts("Attention", "CenterCropPad", "GeGLU", "MeanVarianceNormalization", "RotaryEmbedding", "SwiGLU")
def _by_definition(node: Node) -> list[Value]:
    if not defs.has(node.operator, node.opset):
        raise invalid(f"the operator does not exist in opset {node.opset}")
    schema: Any = defs.get_schema(node.operator, node.opset)
    for name, declared in schema.attributes.items():
        node.accept(name, declared.type.value)
    attributes = {name: declared.default_value for name, declared in schema.attributes.items()}
    attributes.update((attribute.name, attribute) for attribute in node.proto.attribute)
    inputs = [(node.input if index < schema.min_input else node.optional)(index) for index in range(schema.max_input)]
    function = _definition(node, schema, inputs[: len(node.proto.input)])

    values = dict(zip(function.input, inputs))
    for step in function.node:
        if step.op_type not in CONVERTERS:
            raise unsupported(f"this form of the operator, which needs {step.op_type},")
        _fill_in_attributes(step, attributes)
        inner = node.inner(step, list(map(values.get, step.input)), function.opset_import[0].version)
        for name, made in zip(step.output, convert(inner)):
            # The definition's constants are no weights of the user's file, so they lose their names.
            values[name] = (
                constant(made.op.data) if step.op_type == "Constant" and isinstance(made.op, Constant) else made
            )
    results = []
    for name, formal in zip(node.output_names, function.output):
        result = values.get(formal) if name else node.input()  # Nothing can read an output that has no name.
        if result is None:
            raise unsupported(f"its output {name!r}, with these inputs,")
        results.append(result)
    return results
