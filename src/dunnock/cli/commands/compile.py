"""`dunnock compile`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from dunnock.api.loading import load_for, locate
from dunnock.api.model import Model, module_of, recipe_of
from dunnock.api.shipping import compile_ahead
from dunnock.backends.cache import Cache, user_cache
from dunnock.backends.cpu.jit.targets import target_of_cpu
from dunnock.cli.opening import open_model, sample_inputs
from dunnock.cli.options import (
    JsonOption,
    PrecisionOption,
    ShapeOption,
    SignatureOption,
    StateOption,
    TensorOption,
    ValueOption,
)
from dunnock.cli.printing import errors_reported, format_amount, print_json, print_line, print_table
from dunnock.compat.litert.opened import OpenedFile
from dunnock.compat.ort.description import as_onnx_runtime_runs
from dunnock.formats.detection import is_tflite
from dunnock.ir.errors import error


def compile(
    sources: Annotated[list[str], typer.Argument(metavar="MODEL...")],
    cpu: Annotated[
        str | None, typer.Option("--cpu", metavar="NAME", help="Another machine's core, such as cortex-a72.")
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="A cache to ship, in place of your own."),
    ] = None,
    tensors: TensorOption = None,
    shapes: ShapeOption = None,
    values: ValueOption = None,
    states: StateOption = None,
    signature: SignatureOption = None,
    precision: PrecisionOption = "float32",
    as_json: JsonOption = False,
) -> None:
    """Fill a cache ahead of time, so that these models start at once and need no compiler."""
    cache = user_cache() if folder is None else Cache(os.path.expanduser(folder), is_shipped=True)
    sizes: dict[str, int] = {}
    with errors_reported(as_json):
        if cpu is not None:
            target_of_cpu(cpu := cpu.strip().lower())
        opening = partial(
            open_model, signature=signature, weights=None, shapes=shapes, values=values, states=states, tensors=tensors
        )
        try:
            # All are opened first, so that a bad one is refused before the long work.
            models = {source: opening(source, cache=cache)[0] for source in sources}
            for model in models.values():
                if not recipe_of(model).outline.is_whole:
                    module_of(model, "compiling ahead of time")
            for source, model in models.items():
                sizes[source] = compile_ahead(model, cpu, precision)
                if not (signature or states or tensors):
                    for other in _as_programs_open(cache, source):
                        _compile_other(other, cpu, precision, shapes, values, done=model)
        except OSError as failure:
            cause = f"the cache in {cache.folder!r} cannot be written ({failure.strerror or failure})"
            raise error(cause, "give a folder that you can write, on a disk with room") from None
    if as_json:
        print_json({"cache": cache.folder, "cpu": cpu, "weight_bytes": sizes})
        return
    print_table(("Model", "Packed weights"), [(source, format_amount(size, "B")) for source, size in sizes.items()])
    print_line(f"Compiled for {cpu or 'this CPU'} into {cache.folder}")


def _compile_other(
    model: Model, cpu: str | None, precision: str, shapes: list[str] | None, values: list[str] | None, *, done: Model
) -> None:
    recipe = recipe_of(model)
    if recipe.outline.is_whole:
        if recipe.key != recipe_of(done).key:
            compile_ahead(model, cpu, precision)
    elif (sample := sample_inputs(model, shapes, values)) is not None:
        compile_ahead(model, cpu, precision, sample)


def _as_programs_open(cache: Cache, source: str) -> Iterator[Model]:
    """As `load` gives it, and as its front door does. They are usually one program, with facts of their own."""
    found = locate(source)
    yield (model := load_for(cache, source, None, None))
    if is_tflite(Path(str(found))):
        file = OpenedFile(cache, found)
        entry, main = file.contents.file.entry(None), file.contents.file.subgraphs[0]
        other = file.model_for(entry, {name: main.tensors[index].shape for name, index in entry.inputs.items()})[0]
    else:
        other = as_onnx_runtime_runs(model)[0]
    if recipe_of(other).key != recipe_of(model).key:
        yield other
