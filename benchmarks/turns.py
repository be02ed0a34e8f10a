"""Times several runtimes in one process, so that all meet the same machine and none disturbs another."""

from __future__ import annotations

import os
import statistics
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from benchmarks.runtimes import Arrays, Runner

# Idle workers spin before they sleep: ONNX Runtime's about 35 ms, Dunnock's 4, LiteRT's 2 and OpenVINO's 1.
PAUSE_SECONDS = 0.12
WARM_UP_SECONDS, WARM_UP_RUNS = 0.05, 2
BLOCK_SECONDS, BLOCK_RUNS = 0.2, 3


@contextmanager
def affinity_restored() -> Iterator[None]:
    """OpenVINO pins the threads that work for it. A pin left on the caller would pass to every thread it starts."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    try:
        yield
    finally:
        if allowed is not None:
            os.sched_setaffinity(0, allowed)


def median_seconds(runners: Mapping[str, Runner], inputs: Arrays, seconds: float) -> dict[str, float]:
    """Each runner's median, from blocks of runs taken in rotating order until about `seconds` have passed."""
    timings: dict[str, list[float]] = {name: [] for name in runners}
    order = deque(runners)
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < len(order) or time.perf_counter() < deadline:
        for name in order:
            time.sleep(PAUSE_SECONDS)
            with affinity_restored():
                _time_runs(runners[name], inputs, WARM_UP_SECONDS, WARM_UP_RUNS)
                timings[name] += _time_runs(runners[name], inputs, BLOCK_SECONDS, BLOCK_RUNS)
        order.rotate()
        rounds += 1
    return {name: statistics.median(times) for name, times in timings.items()}


def _time_runs(run: Runner, inputs: Arrays, least_seconds: float, least_runs: int) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + least_seconds
    while len(times) < least_runs or time.perf_counter() < deadline:
        start = time.perf_counter()
        run(inputs)
        times.append(time.perf_counter() - start)
    return times
