"""`dunnock profile`."""

from __future__ import annotations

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
from dunnock.cli.printing import errors_reported, format_nodes, print_json, print_line, print_table
from dunnock.formats.atomic import write_atomically


def profile(
    source: ModelArgument,
    files: InputsArgument = None,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to keep running.")] = 2.0,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JSON that Perfetto opens.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw time per step, and memory over time.")] = None,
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
            }
        )
        return
    rows = (
        (
            number,
            f"{step.seconds * 1e3:.4f}",
            f"{step.share:.1%}",
            f"{step.gflops:.1f}" if step.flops else "-",
            step.backend,
            step.kernel,
            format_nodes(step.nodes),
        )
        for number, step in enumerate(result.steps)
    )
    print_table(("Step", "ms", "Share", "GFLOP/s", "Back end", "Kernel", "Nodes"), rows)
    print_line(f"The steps add up to {result.step_seconds * 1e3:.3f} ms.")
    print_line(f"An unwatched run takes {result.run_seconds * 1e3:.3f} ms.")
