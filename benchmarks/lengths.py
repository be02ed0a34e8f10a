"""Times MiniLM at lengths that a warm session has not seen, and then again at each."""

from __future__ import annotations

import argparse
import statistics
import time

import numpy as np

from benchmarks.changing import random_tokens
from benchmarks.models import model_path
from benchmarks.options import positive
from benchmarks.report import milliseconds, print_header, print_row, print_setting
from benchmarks.runtimes import Arrays, Runner, open_dunnock, open_onnxruntime

LENGTHS, WARMING_LENGTH, REPEATS = range(2, 102), 8, 3


def _seconds(run: Runner, inputs: Arrays) -> float:
    start = time.perf_counter()
    run(inputs)
    return time.perf_counter() - start


def extra_seconds(run: Runner) -> list[float]:
    """For each length, in a shuffled order, its first run less the median of the next few."""
    run(random_tokens(WARMING_LENGTH))
    lengths = np.random.default_rng(0).permutation([length + (length >= WARMING_LENGTH) for length in LENGTHS])
    extras = []
    for inputs in map(random_tokens, lengths):
        first, *again = (_seconds(run, inputs) for _ in range(1 + REPEATS))
        extras.append(first - statistics.median(again))
    return extras


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=positive, default=2)
    threads, path = parser.parse_args().threads, model_path("minilm")
    print_setting(
        f"Threads {threads}. Milliseconds more than a repeated length, over {len(LENGTHS)} new ones.", "onnxruntime"
    )
    print_header("Runtime", "Median", "90th percentile", "Worst")
    for name, run in (
        ("Dunnock", open_dunnock(path, threads, "cpu")),
        ("ONNX Runtime", open_onnxruntime(path, threads)),
    ):
        print_row(name, *map(milliseconds, np.percentile(extra_seconds(run), [50, 90, 100])))


if __name__ == "__main__":
    main()
