"""Links a program's functions, and the executor that runs them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from dunnock.backends.cpu.jit.cache import cached_objects
from dunnock.backends.cpu.jit.elf import link_objects
from dunnock.backends.cpu.native import executor
from dunnock.backends.cpu.native.code import Code
from dunnock.backends.cpu.target import Target


@functools.cache
def _executor_for(target: Target) -> Code:
    def source(name: str) -> str:
        return executor.source(name, target) + executor.python_entry(name)

    ((name, file),) = cached_objects({source("executor"): source}, target).items()
    return link_objects([file], [f"{name}.worker", f"{name}.entry"])


def link(target: Target, writers: Mapping[str, Callable[[str], str]]) -> tuple[Code, Code]:
    objects = cached_objects(writers, target)
    return link_objects(objects.values(), list(objects)), _executor_for(target)
