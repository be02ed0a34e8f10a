"""Writes small TFLite files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


@dataclass(eq=False)
class Tensor:
    """`data` makes it a weight. `sample` is what to feed it, as an input. `fields` go into its table as they are."""

    shape: Sequence[int] = ()
    dtype: Any = np.float32
    scale: float | Sequence[float] | None = None
    zero_point: int = 0
    axis: int = 0
    data: np.ndarray | None = None
    sample: np.ndarray | None = None
    name: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)


def weight(data: Any, dtype: Any = None, **others: Any) -> Tensor:
    data = np.asarray(data, dtype)
    return Tensor(data.shape, data.dtype, data=data, **others)


def fed(sample: Any, dtype: Any = None, **others: Any) -> Tensor:
    sample = np.asarray(sample, dtype)
    return Tensor(sample.shape, sample.dtype, sample=sample, **others)


def ints(*numbers: Any) -> Tensor:
    return weight(numbers, np.int32)


def scalar(number: int) -> Tensor:
    return weight(number, np.int32)


def resource() -> Tensor:
    return Tensor(fields={"type": schema.TensorType.RESOURCE})


def options(kind: str, **fields: Any) -> Any:
    table = getattr(schema, kind + "OptionsT")()
    assert fields.keys() <= vars(table).keys()
    vars(table).update(fields)
    return table


@dataclass
class Operator:
    """A `name` that the schema lacks is that of a custom operator, whose `options` are bytes."""

    name: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    options: Any = None
    intermediates: Sequence[Tensor] = ()


@dataclass
class Subgraph:
    inputs: Sequence[Tensor]
    operators: Sequence[Operator]
    outputs: Sequence[Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        used = [t for op in self.operators for t in (*op.inputs, *op.intermediates, *op.outputs) if t is not None]
        return list(dict.fromkeys([*used, *self.inputs, *self.outputs]))


def around(*operators: Operator) -> Subgraph:
    """Its inputs are the tensors that have samples, and its outputs those of the last operator."""
    inputs = [t for operator in operators for t in operator.inputs if t is not None and t.sample is not None]
    return Subgraph(list(dict.fromkeys(inputs)), operators, operators[-1].outputs)


Signatures = dict[str, tuple[int, dict[str, Tensor], dict[str, Tensor]]]


def build(*subgraphs: Subgraph, signatures: Signatures | None = None) -> schema.ModelT:
    model = schema.ModelT(version=3, operatorCodes=[], buffers=[schema.BufferT()], signatureDefs=[])
    model.subgraphs = [_subgraph(model, subgraph, f"g{index}") for index, subgraph in enumerate(subgraphs)]
    for key, (index, *ends) in (signatures or {}).items():
        tensors = subgraphs[index].tensors
        links = ([schema.TensorMapT(name, tensors.index(tensor)) for name, tensor in end.items()] for end in ends)
        model.signatureDefs.append(schema.SignatureDefT(*links, signatureKey=key, subgraphIndex=index))
    return model


def pack(model: schema.ModelT) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def write(*subgraphs: Subgraph, signatures: Signatures | None = None) -> bytes:
    return pack(build(*subgraphs, signatures=signatures))


def _subgraph(model: schema.ModelT, subgraph: Subgraph, prefix: str) -> schema.SubGraphT:
    places = {tensor: place for place, tensor in enumerate(subgraph.tensors)}
    return schema.SubGraphT(
        tensors=[_tensor(model, tensor, f"{prefix}t{place}") for tensor, place in places.items()],
        inputs=[places[tensor] for tensor in subgraph.inputs],
        outputs=[places[tensor] for tensor in subgraph.outputs],
        operators=[_operator(model, operator, places) for operator in subgraph.operators],
    )


def _tensor(model: schema.ModelT, tensor: Tensor, spare_name: str) -> schema.TensorT:
    table = schema.TensorT(shape=list(tensor.shape), name=spare_name if tensor.name is None else tensor.name)
    table.type = getattr(schema.TensorType, np.dtype(tensor.dtype).name.upper())
    if tensor.data is not None:
        table.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(data=np.frombuffer(tensor.data.tobytes(), np.uint8)))
    if tensor.scale is not None:
        scales = np.ravel(tensor.scale).tolist()
        table.quantization = schema.QuantizationParametersT(
            scale=scales, zeroPoint=[tensor.zero_point] * len(scales), quantizedDimension=tensor.axis
        )
    vars(table).update(tensor.fields)
    return table


def _operator(model: schema.ModelT, operator: Operator, places: dict[Tensor, int]) -> schema.OperatorT:
    table = schema.OperatorT(opcodeIndex=len(model.operatorCodes))
    for end in ("inputs", "outputs", "intermediates"):
        setattr(table, end, [places.get(tensor, -1) for tensor in getattr(operator, end)])
    code = getattr(schema.BuiltinOperator, operator.name, schema.BuiltinOperator.CUSTOM)
    version = 3 if operator.name == "BROADCAST_TO" else 1  # LiteRT has withdrawn its first.
    is_custom = code == schema.BuiltinOperator.CUSTOM
    model.operatorCodes.append(
        schema.OperatorCodeT(min(code, 127), operator.name if is_custom else None, version, code)
    )
    if is_custom:
        table.customOptions = list(operator.options or b"")
    elif operator.options is not None:
        kind = type(operator.options).__name__.removesuffix("T")
        if hasattr(schema.BuiltinOptions, kind):
            table.builtinOptionsType, table.builtinOptions = getattr(schema.BuiltinOptions, kind), operator.options
        else:
            table.builtinOptions2Type, table.builtinOptions2 = getattr(schema.BuiltinOptions2, kind), operator.options
    return table
