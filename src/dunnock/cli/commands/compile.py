"""`dunnock compile`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from dunnock.api.loading import locate
from dunnock.api.model import Model
from dunnock.api.shipping import compile_ahead
from dunnock.backends.cache import Cache, user_cache
from dunnock.backends.cpu.jit.targets import target_of_cpu
from dunnock.cli.opening import open_model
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
from dunnock.compat.onnxruntime import as_onnx_runtime_runs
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
    rows = []
    with errors_reported(as_json):
        if cpu is not None:
            target_of_cpu(cpu := cpu.strip().lower())
        options = {"signature": signature, "shapes": shapes, "values": values, "states": states, "tensors": tensors}
        # All are opened first, so that a bad one is refused before the long work.
        try:
            models = {source: open_model(source, weights=None, cache=cache, **options)[0] for source in sources}  # type: ignore[arg-type]
            for source in list(models):
                model = models.pop(source)
                rows.append({"model": source, "weight_bytes": compile_ahead(model, cpu, precision)})
                for other in () if any(options.values()) else _as_front_doors_run(cache, source, model):
                    compile_ahead(other, cpu, precision)
        except OSError as failure:
            cause = f"the cache in {cache.folder!r} cannot be written ({failure.strerror or failure})"
            raise error(cause, "give a folder that you can write, on a disk with room") from None
    if as_json:
        print_json({"cache": cache.folder, "cpu": cpu, "models": rows})
        return
    print_table(("Model", "Packed weights"), [(row["model"], format_amount(row["weight_bytes"], "B")) for row in rows])  # type: ignore[arg-type]
    print_line(f"Compiled for {cpu or 'this CPU'} into {cache.folder}")


def _as_front_doors_run(cache: Cache, source: str, model: Model) -> Iterator[Model]:
    """Usually the same program, but each remembers facts of its own."""
    found = locate(source)
    if not is_tflite(Path(str(found))):
        yield as_onnx_runtime_runs(model)[0]
        return
    file = OpenedFile(cache, found)
    entry, main = file.contents.file.entry(None), file.contents.file.subgraphs[0]
    yield file.model_for(entry, {name: main.tensors[index].shape for name, index in entry.inputs.items()})[0]
