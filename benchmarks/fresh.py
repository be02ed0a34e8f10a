"""Runs a probe in a new interpreter, where nothing has been imported, compiled or allocated yet."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.models import REPOSITORY, model_path, sample_inputs


def probe_cold_and_warm(
    probe: str, name: str, *, backend: str, threads: int, batch: int
) -> dict[str, dict[str, float]]:
    """The figures that a module of `benchmarks.probes` prints: with an empty kernel cache, then with that filled."""
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder, "inputs.npz")
        np.savez(inputs, **sample_inputs(name, batch))
        command = [sys.executable, "-m", f"benchmarks.probes.{probe}", model_path(name), inputs, backend, str(threads)]
        environment = os.environ | {"DUNNOCK_CACHE_DIR": str(Path(folder, "cache"))}
        return {
            cache: json.loads(subprocess.check_output(command, cwd=REPOSITORY, env=environment))
            for cache in ("cold", "warm")
        }
