"""Races SmolLM2 in 4 bits against llama.cpp and onnxruntime-genai. Dunnock and llama.cpp read the same Q4_0 file."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.language_models import SIZES, genai_of, gguf_of
from benchmarks.options import positive
from benchmarks.probes import generation as probe
from benchmarks.report import print_header, print_row, print_setting

PROMPT, LONG_CONTEXT, DECODED = 128, 1000, 8
_TOKENS = np.random.default_rng(0).integers(100, 40000, probe.CONTEXT).tolist()


def _rate(count: int, work: Callable[[], object]) -> float:
    time.sleep(0.03)  # For the last runtime's workers to sleep.
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)


def _decoding(runner: Any) -> float:
    return _rate(DECODED, lambda: [runner.feed([token]) for token in _TOKENS[:DECODED]])


def _short_turn(runner: Any) -> tuple[float, float]:
    runner.reset()
    return _rate(PROMPT, lambda: runner.feed(_TOKENS[:PROMPT])), _decoding(runner)


def _bandwidth(size: int, threads: int) -> float:
    """Bytes a second, of summing as many as the weights."""
    parts = np.array_split(np.ones(size // 8, np.int64), threads)
    with ThreadPoolExecutor(threads) as pool:
        return max(_rate(size, lambda: list(pool.map(np.sum, parts))) for _ in range(5))


def _race(size: str, paths: dict[str, str], threads: int, turns: int) -> None:
    runners = [probe.RUNTIMES[name](path, threads) for name, path in paths.items()]
    prompt, short = np.median([list(map(_short_turn, runners)) for _ in range(turns)], 0).T
    for runner in runners:
        runner.feed(_TOKENS[PROMPT + DECODED : LONG_CONTEXT - turns * DECODED // 2])
    long = np.median([list(map(_decoding, runners)) for _ in range(turns)], 0)
    weight_bytes = os.path.getsize(paths["Dunnock"])
    share = f"{short[0] * weight_bytes / _bandwidth(weight_bytes, threads):.0%}"
    for work, rates, more in (("prompt", prompt, ""), ("decoding at 128", short, share), ("at 1,000", long, "")):
        print_row(size, threads, work, *(f"{rate:.0f}" for rate in rates), f"{rates[0] / rates[1:].max():.2f}x", more)


def _process(name: str, path: str, count: int) -> dict[str, float]:
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-P", probe.__file__, name, path, str(count)], env=environment)
    return {"seconds": time.perf_counter() - start, **json.loads(printed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES)
    parser.add_argument("--threads", type=positive, nargs="+", default=[1, 2])
    parser.add_argument("--turns", type=int, choices=range(1, 16), default=5, metavar="N")
    options = parser.parse_args()
    files = {
        size: dict(zip(probe.RUNTIMES, map(str, [*[gguf_of(size, "Q4_0")] * 2, genai_of(size)])))
        for size in options.sizes
    }
    print_setting(f"Tokens a second, the median of {options.turns} turns.", "llama-cpp-python", "onnxruntime-genai")
    print_header("Model", "Threads", "Work", *probe.RUNTIMES, "Ratio", "Of the read bandwidth")
    for size, paths in files.items():
        for threads in options.threads:
            _race(size, paths, threads, options.turns)
    print()
    print_header("Model", "Runtime", "Warm start, s", "Peak MB at 1,000 tokens", "`memory.total` / rise")
    for size, paths in files.items():
        starts = np.median([[_process(*each, 1)["seconds"] for each in paths.items()] for _ in range(options.turns)], 0)
        for (name, path), seconds in zip(paths.items(), starts):
            full = _process(name, path, LONG_CONTEXT)
            share = f"{full['planned'] / full['rise']:.2f}" if full["planned"] else ""
            print_row(size, name, f"{seconds:.2f}", f"{full['peak'] / 1e6:.0f}", share)


if __name__ == "__main__":
    main()
