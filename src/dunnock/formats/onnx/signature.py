"""The types of a model's inputs."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import TensorShapeProto, ValueInfoProto

from dunnock.formats.onnx.tensors import dtype_of
from dunnock.ir.dims import Dim, symbol
from dunnock.ir.errors import error
from dunnock.ir.types import TensorType

_PLACEHOLDERS = ("", "?", "-1", "None")
"""What exporters write for "any size". Two such dimensions need not be equal."""


class InputTypes:
    """Gives each unnamed dynamic dimension a name that no other dimension has."""

    def __init__(self, inputs: Iterable[ValueInfoProto]) -> None:
        self._taken = {dim.dim_param for info in inputs for dim in info.type.tensor_type.shape.dim}

    def __call__(self, info: ValueInfoProto) -> TensorType:
        subject = f"the input {info.name!r}"
        if not info.type.HasField("tensor_type"):
            raise error(f"{subject} is not a dense tensor", "export the model with plain tensors as its inputs")
        declared = info.type.tensor_type
        dtype = dtype_of(declared.elem_type, subject)
        if not declared.HasField("shape"):
            raise error(f"{subject} has no rank", "give it a shape in the model; its dimensions may be dynamic")
        shape = (self._extent(dim, f"{info.name}_dim{axis}") for axis, dim in enumerate(declared.shape.dim))
        return TensorType(dtype, tuple(shape))

    def _extent(self, dim: TensorShapeProto.Dimension, spare_name: str) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        if dim.dim_param not in _PLACEHOLDERS:
            return symbol(str(dim.dim_param))
        while spare_name in self._taken:
            spare_name += "_"
        self._taken.add(spare_name)
        return symbol(spare_name)
