"""A `File` as a flatbuffer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import flatbuffers
import numpy as np
import tflite

from dunnock.formats.detection import TFLITE_IDENTIFIER
from dunnock.formats.tflite.file import Entry, File, Operator, Subgraph, Tensor
from dunnock.formats.tflite.reader import BUILTIN_NAMES, SCHEMA_VERSION
from dunnock.formats.tflite.tables import accessors
from dunnock.formats.tflite.tensors import BLOCKWISE, RESOURCE
from dunnock.ir.types import FLOAT32, INT32, INT64, UINT8, DType

ALIGNMENT = 16
_CODES = {name: code for code, name in BUILTIN_NAMES.items()}
_VECTOR_TYPES: dict[str, DType] = {"boundaries": FLOAT32, "composite_attributes": UINT8}
"""Of the options that are vectors. The others are int32, or in StableHLO's tables int64."""


def _type_code(dtype: DType) -> int:
    return int(getattr(tflite.TensorType, "RESOURCE" if dtype == RESOURCE else dtype.name.upper()))


def offsets(builder: flatbuffers.Builder, tables: Iterable[int]) -> int:
    """A vector of tables."""
    listed = list(tables)
    builder.StartVector(4, len(listed), 4)
    for table in reversed(listed):
        builder.PrependUOffsetTRelative(table)
    return int(builder.EndVector())


def aligned_bytes(builder: flatbuffers.Builder, data: bytes) -> int:
    builder.Prep(ALIGNMENT, len(data))
    return int(builder.CreateByteVector(data))


def serialized(file: File) -> bytes:
    return _Serializer().file(file)


def _packed(tensor: Tensor) -> bytes:
    if tensor.opaque is not None:
        return tensor.opaque[1]
    if tensor.data is None or not tensor.is_int4:
        return b"" if tensor.data is None else tensor.data.tobytes()
    halves = np.append(tensor.data.ravel().view(UINT8) & 15, np.zeros(tensor.data.size % 2, UINT8))
    return bytes((halves[::2] | halves[1::2] << 4).tobytes())


class _Serializer:
    def __init__(self) -> None:
        self._builder = flatbuffers.Builder()
        self._buffers = {b"": 0}
        self._codes: dict[tuple[str, bool, int], int] = {}

    def _table(self, kind: str, **fields: Any) -> int:
        """Text and arrays are written first. Any other field is a number or an offset, or None to leave it out."""
        builder = self._builder
        for name, value in fields.items():
            if isinstance(value, str | bytes):
                fields[name] = builder.CreateString(value, errors="backslashreplace")
            elif isinstance(value, np.ndarray):
                fields[name] = builder.CreateNumpyVector(value)
        getattr(tflite, f"{kind}Start")(builder)
        for name, value in fields.items():
            if value is not None:
                getattr(tflite, f"{kind}Add{name}")(builder, value)
        return int(builder.EndObject())

    def _buffer(self, data: bytes) -> int:
        return self._buffers.setdefault(data, len(self._buffers))

    def file(self, file: File) -> bytes:
        builder = self._builder
        subgraphs = offsets(builder, map(self._subgraph, file.subgraphs))
        records = [self._table("Metadata", Name=name, Buffer=self._buffer(data)) for name, data in file.records.items()]
        buffers = (self._table("Buffer", Data=aligned_bytes(builder, data) if data else None) for data in self._buffers)
        model = self._table(
            "Model",
            Version=SCHEMA_VERSION,
            Buffers=offsets(builder, buffers),
            OperatorCodes=offsets(builder, (self._code(*key) for key in self._codes)),
            Subgraphs=subgraphs,
            Description=file.description or None,
            Metadata=offsets(builder, records),
            SignatureDefs=offsets(builder, (self._signature(*pair) for pair in file.signatures.items())),
        )
        builder.Finish(model, TFLITE_IDENTIFIER)
        return bytes(builder.Output())

    def _code(self, name: str, is_custom: bool, version: int) -> int:
        code = (
            tflite.BuiltinOperator.CUSTOM if is_custom else _CODES.get(name) or int(name.partition("BUILTIN_")[2] or 0)
        )
        return self._table(
            "OperatorCode",
            DeprecatedBuiltinCode=min(code, tflite.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES),
            BuiltinCode=code,
            CustomCode=name if is_custom else None,
            Version=version,
        )

    def _signature(self, key: str, entry: Entry) -> int:
        def links(ends: Mapping[str, int]) -> int:
            return offsets(self._builder, (self._table("TensorMap", Name=n, TensorIndex=at) for n, at in ends.items()))

        ends = {"Inputs": links(entry.inputs), "Outputs": links(entry.outputs)}
        return self._table("SignatureDef", SignatureKey=key, SubgraphIndex=entry.subgraph, **ends)

    def _subgraph(self, subgraph: Subgraph) -> int:
        tensors = list(subgraph.tensors)
        tables = [self._tensor(tensor, tensors) for tensor in tensors]  # The scales of blocks join the list.
        return self._table(
            "SubGraph",
            Tensors=offsets(self._builder, tables),
            Inputs=np.array(subgraph.inputs, INT32),
            Outputs=np.array(subgraph.outputs, INT32),
            Operators=offsets(self._builder, map(self._operator, subgraph.operators)),
            Name=subgraph.name or None,
        )

    def _tensor(self, tensor: Tensor, tensors: list[Tensor]) -> int:
        code = tflite.TensorType.INT4 if tensor.is_int4 else _type_code(tensor.dtype)
        return self._table(
            "Tensor",
            Shape=np.array(tensor.shape, INT32),
            Type=code if tensor.opaque is None else tensor.opaque[0],
            Buffer=self._buffer(_packed(tensor)),
            Name=tensor.stored_name,
            Quantization=self._blocks(tensor, tensors) if tensor.block_size else self._quantization(tensor),
            IsVariable=tensor.is_variable,
            ShapeSignature=np.array(tensor.shape_signature, INT32) if -1 in tensor.shape_signature else None,
            HasRank=True,
        )

    def _quantization(self, tensor: Tensor) -> int | None:
        if (quantization := tensor.quantization) is None:
            return None
        scales, zero_points = np.broadcast_arrays(np.ravel(quantization.scale), np.ravel(quantization.zero_point))
        return self._table(
            "QuantizationParameters",
            Scale=scales.astype(FLOAT32),
            ZeroPoint=zero_points.astype(INT64),
            QuantizedDimension=quantization.axis,
        )

    def _blocks(self, tensor: Tensor, tensors: list[Tensor]) -> int:
        scales = tensor.block_scales
        assert scales is not None
        name = f"{tensor.stored_name}_scales"
        shape = scales.shape
        tensors.append(
            Tensor(name=name, stored_name=name, dtype=scales.dtype, shape=shape, shape_signature=shape, data=scales)
        )
        # The schema package has no class for this table: the scales' tensor, the zero points', and the size.
        self._builder.StartObject(3)
        for slot, number in enumerate((len(tensors) - 1, -1, tensor.block_size)):
            self._builder.PrependInt32Slot(slot, number, 0)
        return self._table("QuantizationParameters", DetailsType=BLOCKWISE, Details=self._builder.EndObject())

    def _operator(self, operator: Operator) -> int:
        fields: dict[str, Any] = {}
        if (kind := operator.options_table) is not None:
            union = "BuiltinOptions" if hasattr(tflite.BuiltinOptions, kind) else "BuiltinOptions2"
            names = accessors(getattr(tflite, kind))
            options = {names[name]: _as_field(kind, name, value) for name, value in operator.options.items()}
            fields = {f"{union}Type": getattr(getattr(tflite, union), kind), union: self._table(kind, **options)}
        return self._table(
            "Operator",
            OpcodeIndex=self._codes.setdefault((operator.name, operator.is_custom, operator.version), len(self._codes)),
            Inputs=np.array(operator.inputs, INT32),
            Outputs=np.array(operator.outputs, INT32),
            Intermediates=np.array(operator.intermediates, INT32) if operator.intermediates else None,
            CustomOptions=np.frombuffer(operator.custom_options, UINT8) if operator.custom_options else None,
            **fields,
        )


def _as_field(table: str, name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return (
            np.array(value, _VECTOR_TYPES.get(name, INT64 if table.startswith("Stablehlo") else INT32))
            if value
            else None
        )
    return _type_code(value) if isinstance(value, np.dtype) else value
