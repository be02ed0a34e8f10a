"""`dunnock run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import dunnock
from dunnock.cli.arrays import check_destination, read_inputs, save_outputs
from dunnock.cli.fallbacks import describe_fallbacks, mention_fallbacks
from dunnock.cli.options import (
    BackendOption,
    InputsArgument,
    JsonOption,
    ModelArgument,
    ShapeOption,
    ThreadsOption,
    compile_model,
    parse_shapes,
)
from dunnock.cli.printing import errors_reported, format_shape, print_json, print_line, print_table
from dunnock.ir.errors import error, quoted
from dunnock.ir.types import Array

_VALUES_SHOWN = 4
_STATISTICS = ("min", "max", "mean", "argmax")


def run(
    source: ModelArgument,
    files: InputsArgument = None,
    destination: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz, or a single one as .npy."),
    ] = None,
    shapes: ShapeOption = None,
    backends: BackendOption = None,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a model once, and summarise each output."""
    with errors_reported(as_json):
        model = dunnock.load(source)
        inputs = read_inputs(files, [info.name for info in model.inputs])
        if missing := [info.name for info in model.inputs if info.name not in inputs]:
            raise error(f"no array is given for {quoted(missing)}", f"add {missing[0]}=file.npy, or give an .npz")
        if destination is not None:
            check_destination(destination, [info.name for info in model.outputs])
        session = compile_model(model, backends, threads, parse_shapes(shapes))
        outputs = session.run(inputs)
        if destination is not None:
            save_outputs(destination, outputs)

    report = {
        "outputs": [_describe_output(name, array) for name, array in outputs.items()],
        "saved": destination and str(destination),
        "fallbacks": describe_fallbacks(session),
    }
    (print_json if as_json else _print_report)(report)


def _describe_output(name: str, array: Array) -> dict[str, Any]:
    statistics = dict.fromkeys(_STATISTICS)
    if array.size:
        with np.errstate(all="ignore"):
            values = (array.min(), array.max(), array.mean(dtype=np.float64), array.argmax())
        statistics = {statistic: value.item() for statistic, value in zip(_STATISTICS, values)}
    first_values = array.flat[:_VALUES_SHOWN].tolist()
    return {"name": name, "dtype": array.dtype.name, "shape": array.shape, **statistics, "first_values": first_values}


def _print_report(report: dict[str, Any]) -> None:
    rows = [
        (
            output["name"],
            output["dtype"],
            format_shape(output["shape"]),
            *(_format_number(output[statistic]) for statistic in _STATISTICS),
            " ".join(map(_format_number, output["first_values"])),
        )
        for output in report["outputs"]
    ]
    print_table(("Output", "Type", "Shape", *map(str.capitalize, _STATISTICS), "First values"), rows)
    mention_fallbacks(report["fallbacks"])
    if report["saved"]:
        print_line(f"Saved to {report['saved']}")


def _format_number(number: float | None) -> str:
    return "-" if number is None else f"{number:.4g}" if isinstance(number, float) else str(number)
