"""Fills a cache ahead of time, for this CPU or another."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from dunnock.api.model import Model, checked_options, module_of, recipe_of
from dunnock.backends.cpu.backend import CpuBackend
from dunnock.backends.cpu.jit.targets import target_of_cpu
from dunnock.backends.protocol import Options
from dunnock.backends.reference import ReferenceBackend
from dunnock.ir.errors import error
from dunnock.ir.types import Array
from dunnock.runtime.compiled_graph import CompiledGraph
from dunnock.runtime.program_store import ANY_THREADS, ProgramStore
from dunnock.runtime.recipe import Recipe
from dunnock.runtime.staged_execution import StagedExecution
from dunnock.runtime.static_execution import whole_program

T = TypeVar("T")
_THREADS = 4
"""What it is tuned for: a usual board's cores. It runs on any number."""


class _ShippingStore(ProgramStore):
    """What it stores serves any thread count, and the CPU that is named."""

    def __init__(self, recipe: Recipe, options: Options, cpu: str | None) -> None:
        super().__init__(recipe, ("cpu", "reference"), options, {})
        self._threads = ANY_THREADS
        self._target = None
        self.weight_bytes = 0
        if cpu is not None:
            self._cpu, self._target = target_of_cpu(cpu)

    def find(self, name: str) -> tuple[CompiledGraph, Any] | None:
        return None

    def compile(self, name: str | None, draft: Callable[[], tuple[CompiledGraph, T]]) -> tuple[CompiledGraph, T]:
        self.backends = [CpuBackend(self._options, self._target), ReferenceBackend(self._options)]
        made = super().compile(name, draft)
        if name is None or super().find(name) is None:
            raise error("the cache could not take the model", "give a plain file, and with -o a folder that has room")
        self.weight_bytes += made[0].weight_bytes
        if self._target is None or self.recipe.outline.is_whole:
            return made
        del self.backends  # A stage must run here too, since its answers choose the next.
        return super().compile(None, draft)


def compile_ahead(model: Model, cpu: str | None, precision: str, sample: Mapping[str, Array] | None = None) -> int:
    """Into the cache that the model was loaded for. Gives the bytes of its packed weights.

    Where the graph depends on the inputs, the stages that `sample` leads through are compiled.
    """
    recipe = recipe_of(model)
    if sample is None and not recipe.outline.is_whole:
        module_of(model, "compiling ahead of time")
    if recipe.source is None:
        raise error("only an ONNX or TFLite file is cached whole", "save the model as ONNX, and compile that file")
    options = replace(checked_options(_THREADS, precision), computes_in_float16=not recipe.outline.has_states)
    # A session in float16 falls back on float32 if it overflows.
    fallbacks = [replace(options, computes_in_float16=False)] if precision == "float16" else []
    for each in (*fallbacks, options):
        store = _ShippingStore(recipe, each, cpu)
        if sample is None:
            whole_program(store)
        else:
            StagedExecution(store, None).run(sample)
    return store.weight_bytes
