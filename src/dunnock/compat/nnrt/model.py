"""A model that is open until it is finished."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from dunnock.api.builder.rules import as_list
from dunnock.compat.codes import member
from dunnock.compat.nnrt.devices import backends_of
from dunnock.compat.nnrt.enums import TensorType
from dunnock.compat.nnrt.errors import Handle, c_function, forbidden
from dunnock.compat.nnrt.operations import Network, Operation, checked_ends, checked_index, new_operation
from dunnock.compat.nnrt.tensors import Entry, TensorDesc, checked_data, new_entry
from dunnock.compat.nnrt.translation import is_available
from dunnock.ir.counts import is_whole
from dunnock.ir.errors import error


class Model(Handle):
    def __init__(self) -> None:
        self._tensors: list[Entry] = []
        self._operations: list[Operation] = []
        self._ends: tuple[tuple[int, ...], tuple[int, ...]] | None = None
        self._finished: Network | None = None

    def _check_open(self) -> None:
        if self._finished is not None:
            raise forbidden("the model is finished", "make every change before finish")

    def _open_entry(self, index: int) -> Entry:
        self._check_open()
        return self._tensors[checked_index(self._tensors, index)]

    @c_function
    def add_tensor(self, data_type: int, shape: Sequence[int] = ()) -> int:
        """Gives its index."""
        self._check_open()
        self._tensors.append(new_entry(data_type, shape))
        return len(self._tensors) - 1

    @c_function
    def add_tensor_to_model(self, desc: TensorDesc) -> int:
        if not isinstance(desc, TensorDesc):
            raise error(f"{desc!r} is no TensorDesc", "give one")
        return self.add_tensor(desc.data_type, desc.shape)

    @c_function
    def set_tensor_type(self, index: int, tensor_type: int) -> None:
        entry = self._open_entry(index)
        entry.tag = member(TensorType, tensor_type)

    @c_function
    def set_tensor_data(self, index: int, data: Any) -> None:
        if (entry := self._open_entry(index)).data is not None:
            raise error(f"tensor {index} has its data already", "set it once")
        entry.data = checked_data(entry, data)

    @c_function
    def set_tensor_quant_params(
        self, index: int, scales: Sequence[float], zero_points: Sequence[int], num_bits: Sequence[int] | None = None
    ) -> None:
        """One of each for the tensor, or for each of its channels."""
        entry = self._open_entry(index)
        factors: list[Any] = as_list(scales) or [scales]
        offsets: list[Any] = as_list(zero_points) or [zero_points]
        bits = [8] * len(factors) if num_bits is None else as_list(num_bits) or [num_bits]
        if not factors or len(offsets) != len(factors) or bits != [8] * len(factors):
            raise error("its scales, zero points and bit counts differ in number, or a count is not 8", "correct them")
        if not (all(isinstance(factor, numbers.Real) for factor in factors) and all(map(is_whole, offsets))):
            raise error(f"the scales are {scales!r} and the zero points {zero_points!r}", "give floats and integers")
        entry.scales, entry.zero_points = tuple(map(float, factors)), tuple(map(int, offsets))

    @c_function
    def add_operation(
        self, type: int, parameters: Sequence[int] | None, inputs: Sequence[int], outputs: Sequence[int]
    ) -> None:
        """Its parameters are read now. Shapes are checked when a compilation is built."""
        self._check_open()
        self._operations.append(new_operation(self._tensors, type, parameters, inputs, outputs))

    @c_function
    def specify_inputs_and_outputs(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self._check_open()
        if self._ends is not None:
            raise forbidden("the inputs and outputs are specified already", "do that once")
        self._ends = checked_ends(self._tensors, inputs, outputs)

    @c_function
    def finish(self) -> None:
        self._check_open()
        if not self._operations or self._ends is None:
            raise forbidden("the model has no operation, or no inputs and outputs", "add and specify them first")
        self._finished = Network(self._tensors, self._operations, *self._ends)

    @c_function
    def get_available_operations(self, device_id: int = 0) -> list[bool]:
        if self._finished is None:
            raise forbidden("the model is not finished", "call finish first")
        backends = backends_of(device_id)
        return [is_available(self._finished, number, backends) for number in range(len(self._operations))]
