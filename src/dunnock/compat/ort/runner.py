"""Runs a model on all that ONNX Runtime takes as inputs, which is more than a `Session` does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dunnock.api.model import Model, changed, module_of
from dunnock.compat.ort.description import Description
from dunnock.compat.ort.errors import Fail, bad_call
from dunnock.compat.ort.options import RunOptions
from dunnock.compat.ort.values import OrtValue
from dunnock.ir.dims import symbol
from dunnock.ir.errors import DunnockError, Problem
from dunnock.ir.lazy import cached_property
from dunnock.runtime.session import Session, stoppable_run


def _run(session: Session, inputs: Mapping[str, Any], options: RunOptions | None) -> dict[str, Any]:
    if options is None:
        return session.run(inputs)
    outcome, work = stoppable_run(session, inputs)
    options._watch(outcome)
    work()
    if outcome.done() and not outcome.cancelled():
        return outcome.result()
    cause = "Exiting due to terminate flag being set to true"  # Programs look for these words.
    raise Fail(Problem(cause=cause, remedy="clear the run options' terminate before the next run"))


class Runner:
    def __init__(self, model: Model, description: Description, threads: int | None) -> None:
        self._model, self._description, self._threads = model, description, threads
        self._inputs = {info.name: info for info in model.inputs}
        self._scalars = {info.name for info in model.inputs if info.shape == () and not info.is_sequence}
        self._overridable = {arg.name for arg in description.overridable} - self._inputs.keys()
        self._overriding: dict[tuple[str, ...], Runner] = {}
        self._session = model.compile(threads=threads)

    def run(self, feed: Mapping[str, Any], options: RunOptions | None) -> dict[str, Any]:
        if not self._overridable.isdisjoint(feed):
            return self._taking(tuple(sorted(self._overridable.intersection(feed)))).run(feed, options)
        inputs = self._description.defaults | {name: self._as_tensor(name, given) for name, given in feed.items()}
        try:
            return _run(self._session, inputs, options)
        except DunnockError as failure:
            if isinstance(failure, Fail) or not self._has_names_at_odds(inputs):
                raise
        return _run(self._untied_session, inputs, options)

    def _taking(self, initializers: tuple[str, ...]) -> Runner:
        """Weights that no run overrides stay constants, which kernels are faster on."""
        if initializers not in self._overriding:
            model = changed(self._model, "specializing.edited_file", "remove_initializers", initializers)
            self._overriding[initializers] = Runner(model, self._description, self._threads)
        return self._overriding[initializers]

    def _as_tensor(self, name: str, given: Any) -> Any:
        """ONNX Runtime takes a nested list for a tensor, and does not check the rank of a scalar."""
        if isinstance(given, OrtValue):
            given = given._held
        elif isinstance(given, list) and (info := self._inputs.get(name)) is not None and not info.is_sequence:
            try:
                given = np.array(given, info.dtype)
            except (TypeError, ValueError, OverflowError) as failure:
                cause = f"input {name!r} is a list that is no tensor of {info.dtype} ({failure})"
                raise bad_call(cause, "pass an array") from None
        return given.reshape(()) if name in self._scalars and getattr(given, "size", 0) == 1 else given

    def _has_names_at_odds(self, inputs: Mapping[str, Any]) -> bool:
        sizes = {
            (name, size)
            for arg in self._description.inputs
            for name, size in zip(arg.shape, getattr(inputs.get(arg.name), "shape", ()))
            if isinstance(name, str)
        }
        return len(dict(sizes)) < len(sizes)

    @cached_property
    def _untied_session(self) -> Session:
        """ONNX Runtime lets dimensions of one name differ, and files that name two batches alike depend on that."""
        from dunnock.api.specializing import resized

        shapes = {
            info.name: tuple(
                extent if isinstance(extent, int) else symbol(f"{info.name}_dim{axis}")
                for axis, extent in enumerate(info.shape)
            )
            for info in self._model.inputs
            if info.shape is not None and not info.is_sequence
        }
        return Model(resized(module_of(self._model), shapes)).compile(threads=self._threads)
