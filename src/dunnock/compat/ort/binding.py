"""I/O binding: inputs and outputs that stay with a session from run to run."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from dunnock.compat.ort.devices import check_is_cpu
from dunnock.compat.ort.errors import bad_call
from dunnock.compat.ort.values import OrtValue, array_at
from dunnock.compat.refusals import refusal
from dunnock.ir.errors import quoted
from dunnock.ir.types import Array

if TYPE_CHECKING:
    from dunnock.compat.ort.options import RunOptions


class _Session(Protocol):
    def run(self, names: Sequence[str], feed: Mapping[str, Any], options: RunOptions | None, /) -> list[Any]: ...


class IOBinding:
    def __init__(self, session: _Session) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, Array | None] = {}
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        check_is_cpu(device_type)
        self._inputs[name] = array_at(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_is_cpu(device_type)
        if buffer_ptr is None:
            self._buffers[name] = self._results[name] = None
        elif element_type is None or shape is None:
            raise bad_call(f"the buffer for {name!r} has no type or no shape", "give element_type and shape too")
        else:
            self._buffers[name] = self._results[name] = array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = self._results[name] = ortvalue.numpy()

    def _run(self, options: RunOptions | None) -> None:
        if not self._buffers:
            raise bad_call("no output is bound", "call bind_output first")
        results = dict(zip(self._buffers, self._session.run(list(self._buffers), self._inputs, options)))
        buffers = {name: buffer for name, buffer in self._buffers.items() if buffer is not None}
        if unfit := [n for n, b in buffers.items() if (b.shape, b.dtype) != (results[n].shape, results[n].dtype)]:
            found = ", ".join(f"{results[name].dtype}{list(results[name].shape)}" for name in unfit)
            raise bad_call(f"the buffer bound to {quoted(unfit)} does not fit its result", f"bind {found}")
        # Filled only now, since a buffer may be an input too, as a decoder's cache is.
        for name, buffer in buffers.items():
            buffer[...] = results[name]
        self._results = results | buffers

    def get_outputs(self) -> list[OrtValue]:
        return list(map(OrtValue, self._results.values()))

    def copy_outputs_to_cpu(self) -> list[Any]:
        return copy.deepcopy(list(self._results.values()))

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._buffers, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """A run has ended when it returns."""

    synchronize_outputs = synchronize_inputs
    get_outputs_as_ortvaluevector = refusal("get_outputs_as_ortvaluevector", "use get_outputs")
