"""Seconds from a bare interpreter to the first result. Only NumPy is imported before the clock starts."""

from __future__ import annotations

import json
import sys
from time import perf_counter

import numpy as np


def main(model_file: str, inputs_file: str, backend: str, threads: str) -> None:
    inputs = dict(np.load(inputs_file))
    shapes = {name: array.shape for name, array in inputs.items()}

    start = perf_counter()
    import dunnock

    imported = perf_counter()
    model = dunnock.load(model_file)
    loaded = perf_counter()
    session = model.compile(backends=[backend], threads=int(threads), shapes=shapes)
    compiled = perf_counter()
    session.run(inputs)
    ran = perf_counter()

    seconds = {
        "Import": imported - start,
        "Load": loaded - imported,
        "Compile": compiled - loaded,
        "Load and compile": compiled - imported,
        "First run": ran - compiled,
    }
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
