"""`dunnock bench`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import typer

import dunnock
from dunnock.api.model import module_of, with_random_weights
from dunnock.cli.data.random_inputs import completed_inputs
from dunnock.cli.fallbacks import describe_fallbacks, mention_fallbacks
from dunnock.cli.opening import open_model
from dunnock.cli.options import (
    BackendOption,
    InputsArgument,
    JsonOption,
    ModelArgument,
    ShapeOption,
    SignatureOption,
    StateOption,
    ThreadsOption,
    ValueOption,
    WeightsOption,
    compile_model,
)
from dunnock.cli.printing import errors_reported, format_amount, format_shape, print_json, print_line, print_table
from dunnock.ir.errors import error
from dunnock.ir.types import Array

_WARM_UP_RUNS = 2
_LEAST_RUNS = 5
_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}


def bench(
    source: ModelArgument,
    files: InputsArgument = None,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to keep running.")] = 2.0,
    runs: Annotated[int | None, typer.Option(metavar="N", help="Time exactly this many runs instead.")] = None,
    tune: Annotated[bool, typer.Option("--tune", help="First find the fastest OpenCL kernels, and keep them.")] = False,
    shapes: ShapeOption = None,
    values: ValueOption = None,
    states: StateOption = None,
    signature: SignatureOption = None,
    weights: WeightsOption = None,
    backends: BackendOption = None,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time loading, compiling and running a model. Inputs that are left out are random."""
    with errors_reported(as_json):
        _check_duration(seconds, runs)
        if tune:
            os.environ["DUNNOCK_OPENCL_TUNE"] = "1"
        start = perf_counter()
        model, given = open_model(
            source, signature=signature, weights=weights, shapes=shapes, values=values, states=states
        )
        model = with_random_weights(model)
        load_seconds = perf_counter() - start

        inputs, made_up = completed_inputs(model, files, given)
        bound = {name: array.shape for name, array in inputs.items()}
        start = perf_counter()
        session = compile_model(model, backends, threads, bound)
        compile_seconds = perf_counter() - start

        first_run_seconds, *_ = _time_runs(session, inputs, 1 + _WARM_UP_RUNS, 0)
        times = _time_runs(session, inputs, runs or _LEAST_RUNS, 0 if runs else seconds)
        report = {
            "inputs": [{"name": name, "shape": shape, "seeded": name in made_up} for name, shape in bound.items()],
            **({} if module_of(model).is_whole else {"is_staged": True}),
            "threads": session.threads,
            "memory_bytes": session.memory.total,
            "load_ms": load_seconds * 1e3,
            "compile_ms": compile_seconds * 1e3,
            "first_run_ms": first_run_seconds * 1e3,
            "runs": len(times),
            **{f"{name}_ms": float(np.percentile(times, rank)) * 1e3 for name, rank in _PERCENTILES.items()},
            "fallbacks": describe_fallbacks(session),
        }
    (print_json if as_json else _print_report)(report)


def _check_duration(seconds: float, runs: int | None) -> None:
    if not 0 <= seconds < math.inf:
        raise error(f"--seconds must be finite and not negative, but is {seconds}", "give one such as --seconds 2")
    if runs is not None and runs < 1:
        raise error(f"--runs must be 1 or more, but is {runs}", "give one such as --runs 100")


def _time_runs(session: dunnock.Session, inputs: Mapping[str, Array], runs: int, seconds: float) -> list[float]:
    """Runs until both `runs` and `seconds` are reached."""
    times: list[float] = []
    deadline = perf_counter() + seconds
    while len(times) < runs or perf_counter() < deadline:
        start = perf_counter()
        session.run(inputs)
        times.append(perf_counter() - start)
    return times


def _print_report(report: dict[str, Any]) -> None:
    rows = [
        ("Input", f"{tensor['name']} {format_shape(tensor['shape'])}{' (random)' if tensor['seeded'] else ''}")
        for tensor in report["inputs"]
    ]
    memory_title = "Memory held" if "is_staged" in report else "Planned memory"
    rows += [("Threads", report["threads"]), (memory_title, format_amount(report["memory_bytes"], "B"))]
    rows += [
        (title, f"{report[key]:.3f} ms")
        for title, key in (("Load", "load_ms"), ("Compile", "compile_ms"), ("First run", "first_run_ms"))
    ]
    print_table(None, rows)
    print()
    titles = ("Runs", *(f"{name.capitalize()} ms" for name in _PERCENTILES))
    print_table(titles, [(report["runs"], *(f"{report[f'{name}_ms']:.3f}" for name in _PERCENTILES))])
    if "is_staged" in report:
        print_line(
            "The graph depends on the inputs: the first run compiles it, and these figures hold for these values."
        )
    mention_fallbacks(report["fallbacks"])
