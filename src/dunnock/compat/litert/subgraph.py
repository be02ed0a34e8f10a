"""One subgraph's tensors by index, and the session that runs it."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from dunnock.compat.litert.details import describe
from dunnock.compat.litert.errors import StateError, bad_argument, bad_state, raised_as
from dunnock.compat.litert.opened import Interface, OpenedFile
from dunnock.formats.tflite.file import Entry, Tensor
from dunnock.ir.dims import Sizes, names_in
from dunnock.ir.errors import DunnockError
from dunnock.ir.types import Array
from dunnock.runtime.session import Session


class Runnable:
    """The states are held here, not in the session: LiteRT shares resource variables among a file's subgraphs."""

    def __init__(
        self, file: OpenedFile, index: int, threads: int, states: dict[str, Array], *, keeps_all: bool
    ) -> None:
        contents = file.contents
        self.subgraph = subgraph = contents.file.subgraphs[index]
        results = [*subgraph.outputs, *(contents.computed[index] if keeps_all else [])]
        ends = ({subgraph.tensors[place].name: place for place in end} for end in (subgraph.inputs, results))
        self._file, self._entry, self._threads = file, Entry(index, *ends), threads
        self._states = states
        self._shapes = {place: tensor.shape for place, tensor in enumerate(subgraph.tensors)}
        self._arrays: dict[int, Array] = {}
        self._compiled: tuple[Interface, Session] | None = None
        self._is_allocated = False

    def details(self, index: int) -> dict[str, Any]:
        return describe(self._tensor(index), index, self._shapes[index])

    def resize(self, index: int, shape: tuple[int, ...], *, strict: bool) -> None:
        tensor = self._tensor(index)
        if index not in self.subgraph.inputs or min(shape, default=0) < 0:
            raise bad_argument(
                f"tensor {index} cannot be resized to {list(shape)}", "give an input's index and a shape"
            )
        signature = tensor.shape_signature
        if strict and (len(shape) != len(signature) or any(old not in (-1, new) for old, new in zip(signature, shape))):
            raise bad_state(
                f"{list(shape)} changes a fixed dimension of {tensor.name!r}, which is {list(signature)}",
                "change only those that are -1, or leave out strict=True",
            )
        if shape != self._shapes[index]:
            self._shapes[index], self._is_allocated = shape, False

    def allocate(self) -> None:
        if self._is_allocated:
            return
        with raised_as(StateError):
            interface, sizes = self._compile({name: self._shapes[index] for name, index in self._entry.inputs.items()})
        for name, index in self._entry.outputs.items():
            shape = interface.output_shapes[name]
            # An extent that data decides is the file's until a run has found it.
            is_known = all(names_in(extent) <= sizes.symbols.keys() for extent in shape)
            self._shapes[index] = sizes.shape(shape) if is_known else self.subgraph.tensors[index].shape
        for index in (*self._entry.inputs.values(), *self._entry.outputs.values()):
            if index not in self._arrays or self._arrays[index].shape != self._shapes[index]:
                self._arrays[index] = np.zeros(self._shapes[index], self.subgraph.tensors[index].dtype)
        self._states.update(
            {name: first.copy() for name, first in interface.states.items() if name not in self._states}
        )
        self._is_allocated = True
        self.reset_variable_tensors()

    def _compile(self, shapes: dict[str, tuple[int, ...]]) -> tuple[Interface, Sizes]:
        """One session serves all the sizes that the file leaves free. LiteRT permits any other too."""
        if self._compiled is not None and (sizes := self._compiled[0].sizes(shapes)) is not None:
            return self._compiled[0], sizes
        model, interface = self._file.model_for(self._entry, shapes)
        self._compiled = interface, model.compile(threads=self._threads)
        self._file.release()
        return interface, interface.sizes(shapes) or Sizes({})

    def reset_variable_tensors(self) -> None:
        if self._compiled is not None:
            firsts = self._compiled[0].states
            self._states.update(
                {name: firsts[name].copy() for name in self._file.contents.variables.values() if name in firsts}
            )

    def invoke(self) -> None:
        if self._compiled is None or not self._is_allocated:
            raise bad_state("the model is not ready to run", "call allocate_tensors() first, and after every resize")
        interface, session = self._compiled
        inputs = {name: self._arrays[index] for name, index in self._entry.inputs.items()}
        try:
            results = session.run(inputs | {name: self._states[name] for name in interface.states})
        except DunnockError as failure:
            raise StateError(*failure.problems) from None
        for name, index in self._entry.outputs.items():
            self._arrays[index] = results[name]
            self._shapes[index] = results[name].shape
        for name in interface.states:
            self._states[name] = results[name]

    def array(self, index: int) -> Array:
        """The tensor itself, not a copy."""
        tensor = self._tensor(index)
        contents, place = self._file.contents, (self._entry.subgraph, index)
        if place in contents.constants and index not in self._arrays:
            constant = np.asarray(self._file.parsed().subgraphs[place[0]].tensors[index].data).view()
            constant.flags.writeable = False
            return constant
        if not self._is_allocated:
            raise bad_argument(f"the tensor {tensor.name!r} has no memory yet", "call allocate_tensors() first")
        if contents.variables.get(place) in self._states:
            return self._states[contents.variables[place]]
        if index not in self._arrays:
            raise bad_argument(
                f"the tensor {tensor.name!r} is inside the model, and is not kept",
                "make the interpreter with experimental_preserve_all_tensors=True",
            )
        return self._arrays[index]

    def set(self, index: int, value: Any) -> None:
        held, given, name = self.array(index), np.asarray(value), self._tensor(index).name
        if not held.flags.writeable:
            raise bad_argument(f"the tensor {name!r} is a constant", "set only inputs and variable tensors")
        if given.dtype != held.dtype:
            cause = f"the tensor {name!r} must be {held.dtype}, but was given {given.dtype}"
            raise bad_argument(cause, f"convert it with .astype(np.{held.dtype})")
        if given.shape != held.shape:
            cause = f"the tensor {name!r} must have the shape {list(held.shape)}, but was given {list(given.shape)}"
            raise bad_argument(cause, "reshape the array, or call resize_tensor_input() and allocate_tensors()")
        held[...] = given

    def _tensor(self, index: int) -> Tensor:
        count = len(self.subgraph.tensors)
        if not isinstance(index, numbers.Integral) or not 0 <= index < count:
            raise bad_argument(f"there is no tensor {index!r} among {count}", "use an 'index' from the tensor details")
        return self.subgraph.tensors[index]
