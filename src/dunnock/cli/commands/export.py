"""`dunnock export`."""

from __future__ import annotations

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import dunnock
from dunnock.api.exporting import exported_paths
from dunnock.api.loading import RANDOM_WEIGHTS, is_ini, locate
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
from dunnock.ir.errors import error

if TYPE_CHECKING:
    from dunnock import Model
    from dunnock.train.exporting import Snapshot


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
    training: Annotated[
        bool, typer.Option("--training", help="Let the C program train an INI model, as it says.")
    ] = False,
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
        model: Model | Snapshot
        if training:
            if signature or shapes or capacity or values or states or tensors:
                raise error("--training exports an INI as it is written", "leave out the options that change the model")
            model, given = _trainer_of(source, weights), None
        else:
            model, given = open_model(
                source,
                signature=signature,
                weights=weights,
                shapes=shapes,
                values=values,
                states=states,
                tensors=tensors,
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


def _trainer_of(source: str, weights: str | None) -> Snapshot:
    from dunnock.formats.nntrainer.reader import read_description
    from dunnock.train.nntrainer.learner import Learner

    if not is_ini(source):
        raise error(
            "only an INI file says how it trains", "make a Trainer in Python, and give that to dunnock.export_c"
        )
    learner = Learner(read_description(Path(str(locate(source)))))
    if weights not in (None, RANDOM_WEIGHTS):
        learner.load(Path(str(locate(str(weights)))))
    return learner.snapshot()
