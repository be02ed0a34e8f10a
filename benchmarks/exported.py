"""Races an export for the host against a session, and sets a profile's steps against a whole run. It needs gcc."""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import dunnock
from benchmarks.options import chosen_models, common_parser
from benchmarks.published import inputs_of, path_of
from benchmarks.report import milliseconds, print_header, print_row, print_setting
from benchmarks.runtimes import Arrays, Runner
from benchmarks.turns import median_seconds


def open_export(made: dunnock.Export, outputs: Arrays) -> Runner:
    """As a shared library, with an arena from the C library's heap."""
    shared = made.object_file.with_suffix(".so")
    subprocess.run(["gcc", "-shared", made.object_file, "-o", shared, "-lm", "-lpthread"], check=True)
    library, allocate = ctypes.CDLL(str(shared)), ctypes.CDLL(None).aligned_alloc
    allocate.restype = ctypes.c_void_p
    arena = ctypes.c_void_p(allocate(ctypes.c_size_t(64), ctypes.c_size_t(made.arena_bytes)))
    library.model_start(arena)

    def run(inputs: Arrays) -> Arrays:
        library.model_run(arena, *(x.ctypes for x in (*inputs.values(), *outputs.values())))
        return outputs

    return run


def main() -> None:
    options = common_parser(__doc__, ("resnet18", "resnet50", "kws_int8")).parse_args()
    print_setting("Median times, taking turns.")
    print_header(
        "Model",
        "Threads",
        "Session ms",
        "Export ms",
        "Export / session",
        "Object less weights, kB",
        "Profile's steps / run",
    )
    for name in chosen_models(options):
        model, inputs = (
            dunnock.load(path_of(name)),
            {key: np.ascontiguousarray(x) for key, x in inputs_of(name).items()},
        )
        for threads in (1, 2):
            with tempfile.TemporaryDirectory() as folder:
                made = dunnock.export_c(
                    model, Path(folder), shapes={k: x.shape for k, x in inputs.items()}, threads=threads
                )
                session = model.compile(threads=threads)
                own, exported = median_seconds(
                    {"": session.run, "C": open_export(made, session.run(inputs))}, inputs, 6
                ).values()
            profile = dunnock.profile(model, inputs, threads=threads, seconds=3)
            code = f"{(made.object_bytes - made.weight_bytes) / 1e3:.0f}"
            steps = f"{profile.step_seconds / profile.run_seconds:.2f}"
            print_row(name, threads, milliseconds(own), milliseconds(exported), f"{exported / own:.2f}", code, steps)


if __name__ == "__main__":
    main()
