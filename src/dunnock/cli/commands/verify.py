"""`dunnock verify`."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import dunnock
from dunnock.cli.data.arrays import read_arrays
from dunnock.cli.data.random_inputs import completed_inputs
from dunnock.cli.opening import open_model
from dunnock.cli.options import (
    DEFAULT_BACKENDS,
    BackendOption,
    InputsArgument,
    JsonOption,
    ModelArgument,
    PrecisionOption,
    ShapeOption,
    SignatureOption,
    StateOption,
    ThreadsOption,
    ValueOption,
    WeightsOption,
)
from dunnock.cli.printing import brief_nodes, errors_reported, print_json, print_line, print_table
from dunnock.debugging.verifying import Baseline
from dunnock.ir.errors import error

_MODEL_SUFFIXES = (".onnx", ".tflite", ".ini")


def verify(
    source: ModelArgument,
    files: InputsArgument = None,
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="WAY", help="A back end (repeatable), another form of the model, or saved tensors."),
    ] = None,
    tolerance: Annotated[float | None, typer.Option(metavar="E", help="The largest error that still agrees.")] = None,
    shapes: ShapeOption = None,
    values: ValueOption = None,
    states: StateOption = None,
    signature: SignatureOption = None,
    weights: WeightsOption = None,
    backends: BackendOption = None,
    threads: ThreadsOption = None,
    precision: PrecisionOption = "float32",
    as_json: JsonOption = False,
) -> None:
    """Run a model two ways, and name the first node where they part. Inputs that are left out are random."""
    with errors_reported(as_json):
        ways = against or ["reference"]
        other = ways[0] if len(ways) == 1 and _suffix(ways[0]) in _MODEL_SUFFIXES else None
        opener = partial(open_model, shapes=shapes, values=values, states=states)
        options = _options_of_forms([source] if other is None else [source, other], signature, weights)
        model, given = opener(source, **options[0])
        baseline = _baseline(ways, model) if other is None else opener(other, **options[1], is_other_form=True)[0]
        inputs, made_up = completed_inputs(model, files, given)
        result = dunnock.verify(
            model,
            inputs,
            against=baseline,
            backends=backends or DEFAULT_BACKENDS,
            threads=threads,
            precision=precision,
            tolerance=tolerance,
        )
    if as_json:
        print_json({"ok": result.ok, **asdict(result), "made_up": made_up})
    else:
        _print_report(result, made_up, is_of_two_files=other is not None)
    if not result.ok:
        raise typer.Exit(1)


def _print_report(result: dunnock.Verification, made_up: Sequence[str], *, is_of_two_files: bool) -> None:
    worst = max((each.error for each in result.layers), default=0)
    if result.ok:
        print_line(f"They agree within {result.tolerance:g}. The largest error of any tensor is {worst:.1e}.")
    else:
        print_line(f"They part at the node {brief_nodes([str(result.node)], 96)}")
    if made_up:
        print_line(f"Random inputs: {textwrap.shorten(', '.join(made_up), 100, placeholder=' ...')}")
    if made_up and is_of_two_files and not result.ok:
        print_line("Give real inputs if either model is quantised: it is close only on those like its samples.")
    rows = (
        (
            brief_nodes([each.tensor]),
            brief_nodes([each.operator or "-"], 24),
            brief_nodes(each.nodes),
            f"{each.error:.1e}",
            "differs" if not result.ok and each.error > result.tolerance else "",
        )
        for each in result.layers
    )
    print()
    print_table(("Tensor", "Operator", "Nodes", "Error", ""), rows)


def _suffix(path: str) -> str:
    return Path(path).suffix.lower()


def _options_of_forms(paths: list[str], signature: str | None, weights: str | None) -> list[dict[str, Any]]:
    """Each option goes to the first file of the format that has a use for it."""
    suffixes = [_suffix(path) for path in paths]
    signed, weighted = (suffixes.index(suffix) if suffix in suffixes else 0 for suffix in (".tflite", ".ini"))
    return [
        {"signature": signature if place == signed else None, "weights": weights if place == weighted else None}
        for place in range(len(paths))
    ]


def _baseline(ways: list[str], model: dunnock.Model) -> Baseline:
    if len(ways) > 1 or _suffix(ways[0]) not in (".npy", ".npz"):
        return ways
    if isinstance(saved := read_arrays(ways[0]), dict):
        return saved
    if len(model.outputs) > 1:
        raise error(f"{ways[0]!r} holds one array, but the model has several outputs", "give an .npz, which names them")
    return {model.outputs[0].name: saved}
