"""The types that a model declares for its inputs and outputs."""

from __future__ import annotations

import contextlib

from onnx import GraphProto, TensorShapeProto, TypeProto, ValueInfoProto

from dunnock.formats.onnx.tensors import dtype_of
from dunnock.ir.dims import Dim, symbol
from dunnock.ir.errors import DunnockError, error
from dunnock.ir.module import Declared

_PLACEHOLDERS = ("", "?", "-1", "None")
"""What exporters write for "any size". Two such dimensions need not be equal."""


def _unwrap(declared: TypeProto) -> tuple[TypeProto, bool, bool]:
    """What is left within an optional and a sequence, and whether there was each."""
    if is_optional := declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    if is_sequence := declared.HasField("sequence_type"):
        declared = declared.sequence_type.elem_type
    return declared, is_sequence, is_optional


class Declarations:
    """Gives each unnamed dynamic dimension a name that no other dimension has."""

    def __init__(self, graph: GraphProto) -> None:
        infos = (*graph.input, *graph.output)
        self._taken = {dim.dim_param for info in infos for dim in _unwrap(info.type)[0].tensor_type.shape.dim}

    def input(self, info: ValueInfoProto) -> Declared:
        subject, (inner, is_sequence, is_optional) = f"the input {info.name!r}", _unwrap(info.type)
        if not inner.HasField("tensor_type"):
            raise error(
                f"{subject} is not a dense tensor, nor a sequence or an optional of them",
                "export the model with plain tensors as its inputs",
            )
        tensor = inner.tensor_type
        shape = tuple(self._extent(dim, f"{info.name}_dim{axis}") for axis, dim in enumerate(tensor.shape.dim))
        dtype = dtype_of(tensor.elem_type, subject)
        return Declared(dtype, shape if tensor.HasField("shape") else None, is_sequence, is_optional)

    def output(self, info: ValueInfoProto) -> Declared:
        """An output need not be declared at all."""
        with contextlib.suppress(DunnockError):
            return self.input(info)
        return Declared(None, None, *_unwrap(info.type)[1:])

    def _extent(self, dim: TensorShapeProto.Dimension, spare_name: str) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        if dim.dim_param not in _PLACEHOLDERS:
            return symbol(str(dim.dim_param))
        while spare_name in self._taken:
            spare_name += "_"
        self._taken.add(spare_name)
        return symbol(spare_name)
