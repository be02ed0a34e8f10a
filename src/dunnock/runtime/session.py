"""A compiled model, ready to run."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from dunnock.backends import pages
from dunnock.backends.protocol import Options
from dunnock.backends.registry import create_backends
from dunnock.formats.imported import Imported
from dunnock.ir.errors import error
from dunnock.ir.graph import Graph
from dunnock.ir.types import Array
from dunnock.runtime.binding import Signature
from dunnock.runtime.partition import Fallback
from dunnock.runtime.schedule import MemoryUse, Plan, Schedule

_Shapes: TypeAlias = tuple[tuple[int, ...], ...]
_MOST_BOUND_SHAPES = 64
_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()


class Session:
    """Made by `Model.compile`. Any number of threads may call it; they take turns."""

    def __init__(
        self, imported: Imported, backends: Sequence[str], options: Options, shapes: Mapping[str, Sequence[int]] | None
    ) -> None:
        self._signature = Signature(imported)
        held = imported.graph
        graph = Graph(
            imported.inputs | {name: held.inputs[name] for name in imported.states},
            imported.outputs | {name: held.outputs[name] for name in imported.states},
        )
        self._first_states = self._states = [np.array(state, order="C") for state in imported.states.values()]
        sizes = None if shapes is None else self._signature.sizes(self._signature.complete(shapes))
        self._schedule = Schedule(graph, create_backends(backends, options))
        self._declared = None if sizes is None else self._schedule.plan(sizes)
        self._output_names = tuple(imported.outputs)
        self._threads = options.threads
        self._arena = pages.allocate(0)
        self._bound: dict[_Shapes, Callable[[list[Array]], list[Array]]] = {}
        self._turn = threading.Lock()
        _SESSIONS.add(self)

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        """The nodes that the first back end refused, with its reasons."""
        return self._schedule.fallbacks

    @property
    def memory(self) -> MemoryUse:
        """What running at the shapes given to `compile` takes. Known without running."""
        return self._declared_plan().memory

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The model's outputs by name, in its order. They are new arrays, and belong to the caller."""
        arrays = self._signature.arrays(inputs)
        shapes = tuple([array.shape for array in arrays])
        with self._turn:
            try:
                # Taken out and put back, which leaves the least recently used first.
                self._bound[shapes] = execute = self._bound.pop(shapes, None) or self._bind(shapes)
                results = execute(arrays + self._states)
            except MemoryError as failure:
                raise error(f"memory ran out: {failure}", "use smaller inputs, or free memory") from None
            self._states = results[len(self._output_names) :]
            return dict(zip(self._output_names, results))

    def reset(self) -> None:
        """Give the model's variable tensors, which keep their values from run to run, their first values again."""
        with self._turn:
            self._states = self._first_states

    def _declared_plan(self) -> Plan:
        if self._declared is None:
            self._declared = self._schedule.plan(self._signature.sizes(self._signature.complete(None)))
        return self._declared

    def _bind(self, shapes: _Shapes) -> Callable[[list[Array]], list[Array]]:
        sizes = self._signature.sizes(dict(zip(self._signature.inputs, shapes)))
        plan = self._declared
        if plan is None or plan.sizes.symbols != sizes.symbols:
            plan = self._schedule.plan(sizes)
        needed = plan.memory.activations + plan.memory.scratch
        if needed > self._arena.size:
            self._bound.clear()
            self._arena = pages.allocate(needed)
        elif len(self._bound) >= _MOST_BOUND_SHAPES:
            del self._bound[next(iter(self._bound))]
        return self._schedule.bind(plan, self._arena)


def _release_turns() -> None:
    """A forked child has none of the threads that were in a run."""
    for session in _SESSIONS:
        session._turn = threading.Lock()


os.register_at_fork(after_in_child=_release_turns)
