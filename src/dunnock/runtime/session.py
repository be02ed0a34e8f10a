"""A compiled model, ready to run."""

from __future__ import annotations

import copy
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dunnock.backends.protocol import HalfOverflow, Options
from dunnock.ir.collector import young_collections_only
from dunnock.ir.errors import Problem, error, out_of_memory, quoted, raise_any, within_memory
from dunnock.ir.types import Array
from dunnock.runtime.binding import ShapesByName
from dunnock.runtime.compiled_graph import MemoryUse
from dunnock.runtime.program_store import ProgramStore
from dunnock.runtime.recipe import Recipe
from dunnock.runtime.static_execution import StaticExecution

if TYPE_CHECKING:
    from concurrent.futures import Future

    from dunnock.ir.module import Module
    from dunnock.runtime.partition import Hints
    from dunnock.runtime.pending import RunQueue
    from dunnock.runtime.placement import Fallback, Placement
    from dunnock.runtime.staged_execution import StagedExecution

_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()


def _engine(store: ProgramStore, shapes: ShapesByName | None) -> StaticExecution | StagedExecution:
    if store.recipe.outline.is_whole:
        return StaticExecution(store, shapes)
    from dunnock.runtime.staged_execution import StagedExecution

    return StagedExecution(store, shapes)


class Session:
    """Made by `Model.compile`. Any number of threads may call it; they take turns."""

    @within_memory()
    @young_collections_only()
    def __init__(
        self,
        recipe: Recipe,
        backends: Sequence[str],
        options: Options,
        shapes: ShapesByName | None,
        hints: Hints | None = None,
    ) -> None:
        options = replace(options, computes_in_float16=not recipe.outline.has_states)
        store = ProgramStore(recipe, backends, options, {} if hints is None else hints)
        if not store.is_caching:
            store.backends  # noqa: B018  Wrong names are refused first.
        if hints is not None:
            _check_hints(hints, recipe.module(), backends)
        self._engine = _engine(store, shapes)
        self._in_float32: Callable[[], StaticExecution | StagedExecution] | None = None
        if options.precision == "float16" and store.may_overflow:
            wide = ProgramStore(recipe, backends, replace(options, computes_in_float16=False), store.hints)
            self._in_float32 = lambda: _engine(wide, shapes)
        self._keys = {info.name: info.keys for info in recipe.outline.outputs if info.keys is not None}
        self._threads, self._stop = options.threads, options.stop
        # Such a model still compiles, since its memory and placement do not depend on the weights.
        self._weightless = None if recipe.outline.has_weights else recipe.module()
        self._turn = threading.Lock()
        self._queue: RunQueue | None = None
        self._queueing = threading.Lock()
        _SESSIONS.add(self)

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def placement(self) -> Placement:
        """Where each node runs and why, and the tensors that are copied between devices."""
        with self._turn:
            return self._engine.placement

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        """The nodes that the first back end refused, with its reasons."""
        from dunnock.runtime.placement import Fallback

        return tuple(
            Fallback(node=each.node, operator=each.operator, backend=each.backend, reason="; ".join(each.refusals))
            for each in self.placement.nodes
            if each.refusals
        )

    @property
    def memory(self) -> MemoryUse:
        """What running at the shapes given to `compile` takes. Known ahead, unless values decide the graph."""
        with self._turn:
            return self._engine.memory()

    def run(self, inputs: Mapping[str, Any], *, out: Mapping[str, Array] | None = None) -> dict[str, Any]:
        """The model's outputs by name, in its order. They are new arrays, but for those that `out` gives to fill.

        A sequence is a list of arrays, and an optional that holds nothing is None.
        """
        if self._weightless is not None:
            self._weightless.check_has_weights()
        with self._turn:
            try:
                outputs = self._run_in_range(inputs, out)
            except MemoryError as failure:
                raise out_of_memory(failure) from None
        return self._with_maps(outputs) if self._keys else outputs

    def run_async(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Array] | None = None, timeout: float | None = None
    ) -> Future[dict[str, Any]]:
        """Start `run` on a copy of the inputs. Such runs take place in the order of their calls.

        `cancel` stops even a run that has begun. One that has not ended `timeout` seconds from now is stopped, and
        fails with a `DunnockError` that is a `TimeoutError` too.
        """
        from dunnock.runtime.pending import RunQueue

        if self._weightless is not None:
            self._weightless.check_has_weights()
        with self._queueing:
            self._queue = self._queue or RunQueue()
        own = copy.deepcopy(dict(inputs)) if isinstance(inputs, Mapping) else inputs
        return self._queue.submit(lambda: self._run(own, out), self._turn, self._stop, timeout)

    def _run(self, inputs: Mapping[str, Any], out: Mapping[str, Array] | None) -> dict[str, Any]:
        with within_memory():
            return self._with_maps(self._run_in_range(inputs, out))

    def _with_maps(self, outputs: dict[str, Any]) -> dict[str, Any]:
        return outputs | {n: [dict(zip(keys, row)) for row in outputs[n].tolist()] for n, keys in self._keys.items()}

    def _run_in_range(self, inputs: Mapping[str, Any], out: Mapping[str, Array] | None) -> dict[str, Any]:
        try:
            return self._engine.run(inputs, out)
        except HalfOverflow as overflow:
            if self._in_float32 is None:
                raise
            warnings.warn(f"This session runs in float32 from now on. {overflow}", RuntimeWarning, stacklevel=3)
        self._engine, self._in_float32 = self._in_float32(), None
        return self._engine.run(inputs, out)

    def reset(self) -> None:
        """Give the model's variable tensors, which keep their values from run to run, their first values again."""
        with self._turn:
            self._engine.reset()


def stoppable_run(session: Session, inputs: Mapping[str, Any]) -> tuple[Future[dict[str, Any]], Callable[[], None]]:
    """An outcome that any thread may cancel, and the function that works it out in the caller's own thread."""
    from dunnock.runtime.pending import PendingRun

    pending = PendingRun(session._stop)
    return pending, lambda: pending.work(lambda: session._run(inputs, None), session._turn)


def _check_hints(hints: Hints, module: Module, backends: Sequence[str]) -> None:
    import difflib

    from dunnock.ops.control import all_nodes

    if not isinstance(hints, Mapping):
        raise error(f"hints must map names of nodes to back ends, but is {hints!r}", "write it as {'conv1': 'cpu'}")
    problems = [
        Problem(cause=f"the hint for {node!r} is {name!r}", remedy=f"add it to backends, or use {quoted(backends)}")
        for node, name in hints.items()
        if name not in backends
    ]
    if module.is_whole:
        names = {origin.name for node in all_nodes(module.graph) for origin in node.origins}
        for node in (node for node in hints if node not in names):
            near = quoted(difflib.get_close_matches(str(node), names, cutoff=0))
            problems.append(Problem(cause=f"the model has no node {node!r}", remedy=f"the nearest names are {near}"))
    raise_any(problems)


def _release_turns() -> None:
    """A forked child has none of the threads that were in a run."""
    for session in _SESSIONS:
        session._turn, session._queueing, session._queue = threading.Lock(), threading.Lock(), None
        session._stop.word[0] = 0


os.register_at_fork(after_in_child=_release_turns)
