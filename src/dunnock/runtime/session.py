"""A compiled model, ready to run."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from dunnock.backends.protocol import Options
from dunnock.backends.registry import create_backends
from dunnock.formats.imported import Imported
from dunnock.formats.staged import Staged
from dunnock.ir.errors import error
from dunnock.runtime.binding import ShapesByName
from dunnock.runtime.partition import Fallback
from dunnock.runtime.schedule import MemoryUse
from dunnock.runtime.unfolding import UnfoldingEngine
from dunnock.runtime.whole import WholeEngine

_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()


class Session:
    """Made by `Model.compile`. Any number of threads may call it; they take turns."""

    def __init__(
        self, source: Imported | Staged, backends: Sequence[str], options: Options, shapes: ShapesByName | None
    ) -> None:
        created = create_backends(backends, options)
        self._engine = (
            WholeEngine(source, created, shapes)
            if isinstance(source, Imported)
            else UnfoldingEngine(source, created, shapes)
        )
        self._threads = options.threads
        self._caution = source.caution if isinstance(source, Imported) else None
        self._turn = threading.Lock()
        _SESSIONS.add(self)

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        """The nodes that the first back end refused, with its reasons."""
        with self._turn:
            return self._engine.fallbacks

    @property
    def memory(self) -> MemoryUse:
        """What running at the shapes given to `compile` takes. Known ahead, unless values decide the graph."""
        with self._turn:
            return self._engine.memory()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The model's outputs by name, in its order. They are new arrays, and belong to the caller.

        A sequence is a list of arrays, and an optional that holds nothing is None.
        """
        if self._caution is not None:
            warnings.warn(self._caution, stacklevel=2)
            self._caution = None
        with self._turn:
            try:
                return self._engine.run(inputs)
            except MemoryError as failure:
                raise error(f"memory ran out: {failure}", "use smaller inputs, or free memory") from None

    def reset(self) -> None:
        """Give the model's variable tensors, which keep their values from run to run, their first values again."""
        with self._turn:
            self._engine.reset()


def _release_turns() -> None:
    """A forked child has none of the threads that were in a run."""
    for session in _SESSIONS:
        session._turn = threading.Lock()


os.register_at_fork(after_in_child=_release_turns)
