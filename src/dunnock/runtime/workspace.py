"""A session's one arena, and the plans that have been bound into it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeAlias

from dunnock.backends import pages
from dunnock.backends.protocol import Watch
from dunnock.runtime.compiled_graph import CompiledGraph, MemoryPlan, Run

_MOST_BOUND_PLANS = 64
Watcher: TypeAlias = Callable[[CompiledGraph, MemoryPlan], Watch]


class Workspace:
    def __init__(self) -> None:
        self._arena = pages.allocate(0)
        self._bound: dict[Hashable, Run] = {}
        self._watcher: Watcher | None = None

    def watch(self, watcher: Watcher | None) -> None:
        self._watcher = watcher
        self._bound.clear()

    def clear(self) -> None:
        self._arena = pages.allocate(0)
        self._bound.clear()

    @property
    def size(self) -> int:
        return self._arena.size

    def find(self, key: Hashable) -> Run | None:
        # Taken out and put back, which leaves the least recently used first.
        if (run := self._bound.pop(key, None)) is not None:
            self._bound[key] = run
        return run

    def bind(self, key: Hashable, compiled: CompiledGraph, plan: MemoryPlan) -> Run:
        needed = plan.layout.size + plan.memory.scratch
        if needed > self._arena.size:
            self._bound.clear()
            self._arena = pages.allocate(needed)
        elif len(self._bound) >= _MOST_BOUND_PLANS:
            del self._bound[next(iter(self._bound))]
        self._bound[key] = run = compiled.bind(
            plan, self._arena, self._watcher(compiled, plan) if self._watcher else None
        )
        return run
