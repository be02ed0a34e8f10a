"""`dunnock check`."""

from __future__ import annotations

from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

import dunnock
from dunnock.api.contents import own_format
from dunnock.api.model import module_of
from dunnock.cli.opening import open_model
from dunnock.cli.options import (
    DEFAULT_BACKENDS,
    BackendOption,
    JsonOption,
    ModelArgument,
    ShapeOption,
    SignatureOption,
    StateOption,
    ValueOption,
    WeightsOption,
    parse_shapes,
)
from dunnock.cli.printing import errors_reported, print_json, print_line, print_table


class Format(StrEnum):
    ONNX, TFLITE = "onnx", "tflite"


def check(
    source: ModelArgument,
    new_head: Annotated[bool, typer.Option("--new-head", help="Also list what stands against a new head.")] = False,
    training: Annotated[bool, typer.Option("--training", help="Also what could not be trained and saved.")] = False,
    quantizing: Annotated[
        bool, typer.Option("--quantizing", help="Also what could not be quantised and saved.")
    ] = False,
    saving: Annotated[bool, typer.Option("--saving", help="Also what could not be saved.")] = False,
    exporting: Annotated[bool, typer.Option("--exporting", help="Also what could not be exported.")] = False,
    format: Annotated[
        Format | None, typer.Option(help="What it would be saved as. By default, the format that it has.")
    ] = None,
    shapes: ShapeOption = None,
    values: ValueOption = None,
    states: StateOption = None,
    signature: SignatureOption = None,
    weights: WeightsOption = None,
    backends: BackendOption = None,
    as_json: JsonOption = False,
) -> None:
    """List every problem of a model, each with its node, cause and remedy."""
    with errors_reported(as_json):
        parse_shapes(shapes)  # A misspelt option is an error of the command, and no problem of the model.
        try:
            model, given = open_model(
                source, signature=signature, weights=weights, shapes=shapes, values=values, states=states
            )
        except dunnock.DunnockError as failure:
            report = dunnock.Report(problems=failure.problems)
        else:
            saves = saving or training or quantizing or format  # Both commands end by saving.
            report = dunnock.check(
                model,
                backends=backends or DEFAULT_BACKENDS,
                shapes=given or None,
                new_head=new_head,
                training=training,
                quantizing=quantizing,
                saving=str(format or own_format(module_of(model))) if saves else False,
                exporting=exporting,
            )
    if as_json:
        print_json({"ok": report.ok, "problems": [asdict(problem) for problem in report.problems]})
    elif report.ok:
        print_line("No problems.")
    else:
        rows = ((each.node or "-", each.operator or "-", each.cause, each.remedy) for each in report.problems)
        print_table(("Node", "Operator", "Problem", "To fix"), rows)
        print_line(f"{len(report.problems)} problem{'s' * (len(report.problems) > 1)}.")
    if not report.ok:
        raise typer.Exit(1)
