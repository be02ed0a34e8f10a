"""Runs public packages on their usual runtime and under `dunnock exec`, in turns, and compares their results."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.options import positive
from benchmarks.probes import programs
from benchmarks.report import print_header, print_row, print_setting

QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "ORT_DISABLE_TELEMETRY": "1"}
LARGEST_ERROR = 1e-3


def run(python: str, name: str, folder: str, *, on_us: bool) -> dict[str, Any]:
    result = Path(folder, "result.json")
    # By -P, the packages do not meet the other probes, which have names such as `memory`.
    command = [
        *([python, "-m", "dunnock", "exec", "--"] if on_us else []),
        python,
        "-P",
        programs.__file__,
        name,
        result,
    ]
    start = time.time()
    ran = subprocess.run(
        command, env=os.environ | QUIET | {"DUNNOCK_CACHE_DIR": folder}, capture_output=True, text=True
    )
    if ran.returncode:
        sys.exit(f"{name} failed{' under dunnock exec' * on_us}:\n{ran.stderr[-3000:]}")
    report = json.loads(result.read_text())
    assert report["is_ours"] == on_us
    return report | {"start": report["answered"] - start}


def leaves(result: Any) -> Iterator[Any]:
    if isinstance(result, list):
        for part in result:
            yield from leaves(part)
    else:
        yield result


def error_between(ours: Any, theirs: Any) -> float:
    """Infinite unless all their text is the same."""
    own, peer = list(leaves(ours)), list(leaves(theirs))
    if not own or [x if isinstance(x, str) else 0 for x in own] != [x if isinstance(x, str) else 0 for x in peer]:
        return np.inf
    a, b = (np.array([x for x in each if not isinstance(x, str)], float) for each in (own, peer))
    return float(np.linalg.norm(a - b) / max(np.linalg.norm(b), 0.01 * b.size**0.5))


def compare(python: str, name: str, turns: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run(python, name, folder, on_us=False)  # It may download.
        cold = run(python, name, folder, on_us=True)
        pairs = [[run(python, name, folder, on_us=on_us) for on_us in (True, False)] for _ in range(turns)]
    ours, theirs = (
        {key: statistics.median(report[key] for report in side) for key in ("seconds", "start", "peak")}
        for side in zip(*pairs)
    )
    error = max(error_between(report["result"], pairs[0][1]["result"]) for report in (cold, pairs[0][0]))
    print_row(
        name,
        *(f"{side['seconds'] * 1e3:.1f}" for side in (ours, theirs)),
        f"{theirs['seconds'] / ours['seconds']:.2f}x",
        *(f"{side['start']:.1f}" for side in (cold, ours, theirs)),
        *(f"{side['peak'] / 1e6:.0f}" for side in (ours, theirs)),
        f"{error:.0e}",
    )
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(programs.PROGRAMS), metavar="PROGRAM")
    parser.add_argument("--python", default=sys.executable, help="of an environment that has them, and Dunnock")
    parser.add_argument("--turns", type=positive, default=3)
    options = parser.parse_args()
    print_setting("Each program with its own default threads. Medians; the cold start is one run.")
    print_header("Program", "Job ms", "Usual", "Ratio", "Cold start s", "Warm", "Usual", "Peak MB", "Usual", "Error")
    errors = {name: compare(options.python, name, options.turns) for name in options.names}
    if apart := [name for name, error in errors.items() if not error <= LARGEST_ERROR]:
        sys.exit(f"The results differ for {', '.join(apart)}.")


if __name__ == "__main__":
    main()
