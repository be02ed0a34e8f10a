"""Tensors that keep their values between runs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.formats.tflite.file import File, Tensor
from dunnock.ir.rules import invalid
from dunnock.ir.types import INT8, Array, Quantization, TensorType
from dunnock.ir.values import Value
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.sources import Input


@dataclass(frozen=True)
class Handle:
    """What a tensor of type RESOURCE holds."""

    variable: str


class Variables:
    """Each has a first value, an input that stands for its value as a run starts, and its value so far."""

    def __init__(self, file: File) -> None:
        self.first: dict[str, Array] = {}
        self.inputs: dict[str, Value] = {}
        self.current: dict[str, Value] = {}
        self.initializers: set[int] = set()
        """The subgraphs that have given first values."""
        tensors = [tensor for subgraph in file.subgraphs for tensor in subgraph.tensors]
        self._taken = {tensor.name for tensor in tensors}
        self._taken.update(name for entry in file.signatures.values() for name in (*entry.inputs, *entry.outputs))
        self._names: dict[object, str] = {}
        self.of_tensors = {tensor: self.name(tensor, tensor.name) for tensor in tensors if tensor.is_variable}

    def name(self, key: object, wanted: str) -> str:
        """The same for equal keys, and unlike that of any tensor, input or output."""
        if key not in self._names:
            while wanted in self._taken:
                wanted += "_state"
            self._taken.add(wanted)
            self._names[key] = wanted
        return self._names[key]

    def declare(self, name: str, first: Array, quantization: Quantization | None = None) -> None:
        self.first[name] = first
        self.inputs[name] = self.current[name] = Input(name, TensorType(first.dtype, first.shape, quantization))()

    def declare_tensor(self, tensor: Tensor) -> None:
        if tensor.data is not None and tensor.data.size:
            raise invalid(f"the variable tensor {tensor.name!r} holds data, which the format does not allow")
        # LiteRT starts int8 at its zero point, and every other type at a stored 0.
        zero = tensor.quantization.zero_point if tensor.quantization and tensor.dtype == INT8 else 0
        first = np.full(tensor.shape, np.ravel(zero)[0], tensor.dtype)
        self.declare(self.of_tensors[tensor], first, tensor.quantization)

    def read(self, name: str) -> Value:
        if name not in self.current:
            raise invalid(f"the variable {name!r} is read before it has a value")
        return self.current[name]

    def assign(self, name: str, value: Value) -> None:
        if name in self.inputs:
            kept = self.inputs[name]
            if (value.dtype, value.rank) != (kept.dtype, kept.rank) or any(
                isinstance(extent, int) and extent != size for extent, size in zip(value.shape, kept.shape)
            ):
                raise invalid(f"the variable {name!r} is {kept.type}, and cannot become {value.type}")
            value = reshape(value, kept.shape)
        self.current[name] = value
