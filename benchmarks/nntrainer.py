"""Training memory on NNTrainer's own benchmark models, beside the figures recorded for its version 0.6.0."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

from benchmarks.models import REPOSITORY
from benchmarks.report import print_header, print_row, print_setting

FOLDER = REPOSITORY.parent / "shared" / "data" / "nntrainer"
RECORDED_MIB = {"linear": 390, "conv": 83, "lstm": 91, "model_a_linear": 195, "model_c_conv": 83}


def main() -> None:
    if not FOLDER.is_dir():
        sys.exit(f"The models are read from {FOLDER}, which is absent.")
    print_setting("The rise in peak resident memory, in MiB, over two steps on one thread.")
    print_header("Model", "NNTrainer", "Dunnock, cold cache", "Dunnock, warm cache")
    for name, theirs in RECORDED_MIB.items():
        command = [sys.executable, "-m", "benchmarks.probes.nntrainer", FOLDER / f"layers_{name}.ini"]
        with tempfile.TemporaryDirectory() as cache:
            options = {"cwd": REPOSITORY, "env": os.environ | {"DUNNOCK_CACHE_DIR": cache}}
            rises = [int(subprocess.check_output(command, **options)) for _ in range(2)]
        print_row(f"layers_{name}.ini", theirs, *(f"{rise / 2**20:.0f}" for rise in rises))


if __name__ == "__main__":
    main()
