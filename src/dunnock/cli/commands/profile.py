"""`dunnock profile`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

import dunnock
from dunnock.cli.data.arrays import input_files
from dunnock.cli.data.random_inputs import completed_inputs
from dunnock.cli.destinations import check_destinations
from dunnock.cli.opening import files_read, open_model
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
from dunnock.cli.plots import check_plot, plot_profile
from dunnock.cli.printing import brief_nodes, errors_reported, print_json, print_line, print_table
from dunnock.debugging.profiling import ProfiledStep
from dunnock.formats.atomic import write_atomically

_SLOWEST = 10


def profile(
    source: ModelArgument,
    files: InputsArgument = None,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to keep running.")] = 2.0,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JSON that Perfetto opens.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw time per step, and memory over time.")] = None,
    shows_all: Annotated[bool, typer.Option("--all", help="List every step too, in order.")] = False,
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
    """Time each step of a model's plan. Inputs that are left out are random."""
    with errors_reported(as_json):
        if plot is not None:
            check_plot(plot)
        model, given = open_model(
            source, signature=signature, weights=weights, shapes=shapes, values=values, states=states
        )
        written = {"--trace": trace, "--plot": plot}
        check_destinations(written, chain(input_files(files, model), files_read(source, weights, values)))
        inputs, _ = completed_inputs(model, files, given)
        result = dunnock.profile(
            model, inputs, backends=backends or DEFAULT_BACKENDS, threads=threads, precision=precision, seconds=seconds
        )
        if trace is not None:
            write_atomically(trace, result.to_trace().encode())
        if plot is not None:
            plot_profile(result, plot)
    if as_json:
        steps = [{**asdict(step), "gflops": step.gflops} for step in result.steps]
        print_json(
            {
                "steps": steps,
                "step_seconds": result.step_seconds,
                "run_seconds": result.run_seconds,
                "runs": result.runs,
                "spread": result.spread,
                "operators": [total._asdict() for total in result.by_operator],
            }
        )
        return
    _print_report(result, shows_all)


def _print_steps(steps: Sequence[tuple[int, ProfiledStep]]) -> None:
    rows = (
        (
            number,
            f"{step.seconds * 1e3:.4f}",
            f"{step.share:.1%}",
            f"{step.gflops:.1f}" if step.flops else "-",
            step.operator,
            step.backend,
            step.kernel,
            brief_nodes(step.nodes),
        )
        for number, step in steps
    )
    print_table(("Step", "ms", "Share", "GFLOP/s", "Operator", "Back end", "Kernel", "Nodes"), rows)


def _print_report(result: dunnock.Profile, shows_all: bool) -> None:
    steps = list(enumerate(result.steps))
    print_line(
        f"A run takes {result.run_seconds * 1e3:.3f} ms. Its steps add up to {result.step_seconds * 1e3:.3f} ms."
    )
    if result.is_noisy:
        print_line(
            f"The machine was too noisy for these times: the middle half of the runs spread over {result.spread:.0%}."
        )
        print_line("Stop other work, or use fewer --threads.")
    print("\nThe slowest steps:")
    _print_steps(sorted(steps, key=lambda numbered: -numbered[1].seconds)[:_SLOWEST])
    print("\nBy operator:")
    rows = (
        (each.operator, each.steps, f"{each.seconds * 1e3:.4f}", f"{each.share:.1%}") for each in result.by_operator
    )
    print_table(("Operator", "Steps", "ms", "Share"), rows)
    if shows_all:
        print("\nEvery step, in order:")
        _print_steps(steps)
    elif len(steps) > _SLOWEST:
        print("\n--all lists every step.")
