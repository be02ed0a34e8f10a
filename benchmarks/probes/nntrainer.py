"""The rise in peak resident memory over two steps of an INI model, through `ml_train`."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
from pathlib import Path

import numpy as np

from benchmarks.probes.memory import load_libraries, resident_bytes
from benchmarks.probes.training import peak_bytes
from dunnock.compat import ml_train


def main(path: str) -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    load_libraries("cpu", 1)
    rng, numbers = np.random.default_rng(0), itertools.count(1)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = resident_bytes()
    model = ml_train.model_construct_with_conf(path)
    ml_train.model_compile(model, "epochs=1")
    batch = ml_train.model_get_input_tensors_info(model)[0].shape[0]

    def fill(inputs: list[np.ndarray], labels: list[np.ndarray], _: object) -> bool:
        for array in (*inputs, *labels):
            rng.random(dtype=np.float32, out=array)
        return next(numbers) == 2 * batch

    ml_train.model_set_dataset(model, ml_train.dataset_create_with_generator(fill))
    with contextlib.redirect_stdout(sys.stderr):
        ml_train.model_run(model)
    print(json.dumps(peak_bytes() - before))


if __name__ == "__main__":
    main(*sys.argv[1:])
