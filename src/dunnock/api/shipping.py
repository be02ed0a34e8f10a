"""Fills a cache ahead of time, for this CPU or another."""

from __future__ import annotations

from dataclasses import replace

from dunnock.api.model import Model, checked_options, module_of, recipe_of
from dunnock.backends.cpu.backend import CpuBackend
from dunnock.backends.cpu.jit.targets import target_of_cpu
from dunnock.backends.reference import ReferenceBackend
from dunnock.ir.errors import error
from dunnock.runtime.program_store import ProgramStore
from dunnock.runtime.static_execution import whole_program

_THREADS = 4
"""What it is tuned for: a usual board's cores. It runs on any number."""


def compile_ahead(model: Model, cpu: str | None, precision: str) -> int:
    """Into the cache that the model was loaded for. Gives the bytes of its packed weights."""
    recipe = recipe_of(model)
    if not recipe.outline.is_whole:
        module_of(model, "compiling ahead of time")
    if recipe.source is None:
        raise error("only an ONNX or TFLite file is cached whole", "save the model as ONNX, and compile that file")
    options = replace(checked_options(_THREADS, precision), computes_in_float16=not recipe.outline.has_states)
    # A session in float16 falls back on float32 if it overflows.
    fallbacks = [replace(options, computes_in_float16=False)] if precision == "float16" else []
    for each in (*fallbacks, options):
        store = ProgramStore(recipe, ("cpu", "reference"), each, {})
        name, target = (None, None) if cpu is None else target_of_cpu(cpu)
        store.ship(name, [CpuBackend(each, target), ReferenceBackend(each)])
        compiled, _ = whole_program(store)
        if store.find("whole") is None:
            raise error(
                f"the cache in {recipe.source.cache.folder!r} could not take the model",
                "give a plain file, and a folder on a disk with room for it with -o",
            )
    return compiled.weight_bytes
