"""Whether resident memory stays flat over many runs, many input sizes and many sessions."""

from __future__ import annotations

import gc
from collections.abc import Callable

import numpy as np
import psutil

import dunnock
from benchmarks.large_graphs import graph_of
from benchmarks.models import model_path
from benchmarks.report import print_header, print_row, print_setting


def watch(title: str, count: int, work: Callable[[int], object]) -> None:
    marks = []
    for number in range(1, count + 1):
        work(number)
        if number % (count // 4) == 0:
            gc.collect()
            marks.append(f"{psutil.Process().memory_info().rss / 1e6:.1f}")
    print_row(f"{count:,} {title}", *marks)


def main() -> None:
    print_setting("Resident MB after each quarter of the work.")
    print_header("Work", "1/4", "2/4", "3/4", "4/4")
    small, x = dunnock.load(graph_of("residual", 40)), {"x": np.ones((2, 8), np.float32)}
    session = small.compile(threads=2)
    watch("runs of a small model", 100_000, lambda _: session.run(x))
    watch("sessions of it, compiled, run and dropped", 200, lambda _: small.compile(threads=2).run(x))
    text = dunnock.load(model_path("minilm"))
    session = text.compile(threads=2)
    # The largest comes first, since the arena rightly grows to the largest.
    shapes = sorted(((batch, length) for batch in range(1, 41) for length in range(1, 41)), key=np.prod)[999::-1]
    watch(
        "input shapes of MiniLM",
        1000,
        lambda number: session.run({info.name: np.ones(shapes[number - 1], np.int64) for info in text.inputs}),
    )


if __name__ == "__main__":
    main()
