"""Times whole processes from their start to a first answer, beside the file's own runtime, with their peak memory."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.changing import phonemes, piper_path
from benchmarks.options import positive
from benchmarks.published import inputs_of, path_of
from benchmarks.report import print_header, print_row, print_setting

THROUGH_COMPAT = ("silero_vad", "piper")
MODELS = ("mobilenetv2_int8", "deeplabv3", "kws_int8", "mobilenetv2", "resnet18", "resnet50", "minilm", *THROUGH_COMPAT)
_PROBE = Path(__file__).parent / "probes" / "first_answer.py"
_COLD_REPEATS = 3


def _start(arguments: list[str], folder: Path, cache: str) -> tuple[float, float]:
    """Seconds and peak bytes. Bytecode is cached, as after any install."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment |= {"DUNNOCK_CACHE_DIR": str(folder / cache), "ORT_DISABLE_TELEMETRY": "1"}
    begun = time.perf_counter()
    peak = subprocess.check_output(
        [sys.executable, "-P", _PROBE, *arguments], env=environment, stderr=subprocess.DEVNULL
    )
    return time.perf_counter() - begun, float(peak)


def _row(name: str, path: Path, folder: Path, repeats: int) -> None:
    arguments = [str(path)]
    for number, (key, array) in enumerate((phonemes(40) if name == "piper" else inputs_of(name)).items()):
        np.save(file := folder / f"{number}.npy", array)
        arguments.append(f"{key}={file}")
    ours, theirs = ["compat" if name in THROUGH_COMPAT else "dunnock", *arguments], ["peer", *arguments]
    cold = np.median([_start(ours, folder, str(number)) for number in range(_COLD_REPEATS)], 0)
    warm, peer = np.median([[_start(each, folder, "0") for each in (ours, theirs)] for _ in range(repeats)], 0)
    seconds, megabytes = zip(*((f"{x[0]:.3f}", f"{x[1] / 1e6:.0f}") for x in (warm, peer, cold)))
    ratios = [f"{ratio:.2f}x" for ratio in peer / warm]
    print_row(name, *seconds[:2], ratios[0], *megabytes[:2], ratios[1], seconds[2], megabytes[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--repeats", type=positive, default=31, help="warm processes for each row (default: 31)")
    options = parser.parse_args()
    print_setting(
        f"Two threads. The median of {options.repeats} processes, in turns, and of {_COLD_REPEATS} cold ones."
    )
    print_header("Model", "Warm s", "Peer's", "Ratio", "Warm MB", "Peer's", "Ratio", "Cold s", "Cold MB")
    for name in options.models:
        if (path := piper_path() if name == "piper" else path_of(name)) is not None:
            with tempfile.TemporaryDirectory() as folder:
                _row(name, path, Path(folder), options.repeats)


if __name__ == "__main__":
    main()
