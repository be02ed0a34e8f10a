"""`dunnock export`."""

from __future__ import annotations

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import dunnock
from dunnock.api.exporting import exported_paths
from dunnock.cli.destinations import check_destinations
from dunnock.cli.opening import files_read, open_model
from dunnock.cli.options import (
    JsonOption,
    ModelArgument,
    PrecisionOption,
    ShapeOption,
    SignatureOption,
    StateOption,
    TensorOption,
    ValueOption,
    WeightsOption,
    parse_shapes,
)
from dunnock.cli.printing import errors_reported, format_amount, print_json, print_table


def export(
    source: ModelArgument,
    folder: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write into.")],
    target: Annotated[
        str, typer.Option("--target", metavar="TARGET", help="host, x86-64-avx2, aarch64, or a core like cortex-a76.")
    ] = "host",
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Begins each C name. The default is the file's.")
    ] = None,
    threads: Annotated[int, typer.Option(metavar="N", help="How many threads to compute on.")] = 1,
    tensors: TensorOption = None,
    shapes: ShapeOption = None,
    capacity: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SIZES", help="An input's largest shape; each run chooses within it. Repeatable."),
    ] = None,
    values: ValueOption = None,
    states: StateOption = None,
    signature: SignatureOption = None,
    weights: WeightsOption = None,
    precision: PrecisionOption = "float32",
    as_json: JsonOption = False,
) -> None:
    """Write an object file, a C header and an example program, which need no Python."""
    from dunnock.export.c_text import identifier

    with errors_reported(as_json):
        name = identifier(Path(source).stem) if name is None else name
        if os.path.isdir(os.path.expanduser(folder)):
            written = {f"-o (for {path.name})": path for path in exported_paths(folder, name)}
            check_destinations(written, files_read(source, weights, values))
        model, given = open_model(
            source, signature=signature, weights=weights, shapes=shapes, values=values, states=states, tensors=tensors
        )
        result = dunnock.export_c(
            model,
            folder,
            target=target,
            name=name,
            shapes=given or None,
            capacity=parse_shapes(capacity, "--capacity") or None,
            threads=threads,
            precision=precision,
        )
    if as_json:
        print_json({key: str(value) if isinstance(value, Path) else value for key, value in asdict(result).items()})
        return
    size, weight_size, arena = (
        format_amount(n, "B") for n in (result.object_bytes, result.weight_bytes, result.arena_bytes)
    )
    rows = [("Object", f"{result.object_file} ({size}, of which weights {weight_size})"), ("Header", result.header)]
    print_table(None, [*rows, ("Example", result.example), ("Arena", arena)])
