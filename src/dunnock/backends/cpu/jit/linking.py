"""Links a program's functions, and the executor that runs them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from dunnock.backends.cpu.jit.cache import cached_objects
from dunnock.backends.cpu.jit.compiler import Library
from dunnock.backends.cpu.native import entry, executor
from dunnock.backends.cpu.native.pool import Executor
from dunnock.backends.cpu.target import Target


@functools.cache
def _executor_for(target: Target) -> Executor:
    def source(name: str) -> str:
        return executor.source(name, target) + entry.source(name)

    objects = cached_objects({source("executor"): source}, target)
    (name,) = objects
    library = Library(objects, target, tuple(f"{name}.{part}" for part in ("worker", "entry", "api")))
    _, worker, function, api = library.addresses.values()
    return Executor(library, worker, entry.Entry(function, api))


def link(target: Target, writers: Mapping[str, Callable[[str], str]]) -> tuple[Library, Executor]:
    shared = _executor_for(target)
    return Library(cached_objects(writers, target), target), shared
