"""Where the time of a run goes."""

from __future__ import annotations

import json
import math
import numbers
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from dunnock.api.model import Model, with_random_weights
from dunnock.backends.watching import Watch
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import error
from dunnock.runtime.compiled_graph import MemoryPlan
from dunnock.runtime.diagnostics import watch
from dunnock.runtime.instructions import Stage
from dunnock.runtime.session import Session

_TURNS, _LEAST_RUNS = 20, 3
_MOST_RUNS_A_TURN = 1000
_HEAVY = r"conv(?!ert)|matmul|gemm|connected|attention|lstm|gru|rnn|pool|einsum"
_MOST_SPREAD = 0.2


@dataclass(frozen=True, kw_only=True)
class ProfiledStep:
    """One kernel's call. `nodes` and `operators` are those of the file that it computes, whole or in part.

    `flops` counts their plain form, so Winograd's method can seem to pass the processor's peak. `live_bytes` are the
    activations that the host holds during it.
    """

    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    backend: str
    kernel: str
    seconds: float
    share: float
    flops: int
    live_bytes: int

    @property
    def operator(self) -> str:
        """The one that its time is put down to: a product or a pool if it has one, and otherwise the first."""
        heavy = (name for name in self.operators if re.search(_HEAVY, name, re.IGNORECASE))
        return next(heavy, self.operators[0] if self.operators else self.kernel)

    @property
    def gflops(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


class OperatorTotal(NamedTuple):
    operator: str
    steps: int
    seconds: float
    share: float


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Median times of the steps in order, and of `runs` whole runs between them that nothing watched.

    `spread` is the range of the middle half of those runs, over their median.
    """

    steps: tuple[ProfiledStep, ...]
    run_seconds: float
    runs: int
    spread: float = 0.0

    @property
    def is_noisy(self) -> bool:
        return self.spread > _MOST_SPREAD

    @property
    def by_operator(self) -> list[OperatorTotal]:
        """The slowest first."""
        groups: dict[str, list[ProfiledStep]] = {}
        for step in self.steps:
            groups.setdefault(step.operator, []).append(step)
        totals = (
            OperatorTotal(name, len(steps), sum(step.seconds for step in steps), sum(step.share for step in steps))
            for name, steps in groups.items()
        )
        return sorted(totals, key=lambda total: -total.seconds)

    @property
    def step_seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def to_trace(self) -> str:
        """JSON in the Trace Event format, which Perfetto opens. The steps lie end to end."""
        events: list[dict[str, Any]] = [{"name": "process_name", "ph": "M", "pid": 1, "args": {"name": "dunnock"}}]
        clock = 0  # In whole nanoseconds, since Perfetto drops a slice that rounding makes overlap the next.
        for step in self.steps:
            length, place = round(step.seconds * 1e9), {"pid": 1, "tid": 1, "ts": clock / 1e3}
            details = {"kernel": step.kernel, "operators": ", ".join(step.operators), "GFLOP/s": round(step.gflops, 1)}
            name = " + ".join(step.nodes) or step.kernel
            events.append({"name": name, "cat": step.backend, "ph": "X", **place, "dur": length / 1e3, "args": details})
            events.append({"name": "activations", "ph": "C", **place, "args": {"bytes": step.live_bytes}})
            clock += length
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})


class _Stopwatch:
    """A run may pass a stage over, or go through it many times."""

    def __init__(self) -> None:
        self.stages: dict[Stage, tuple[Sizes, MemoryPlan]] = {}
        self.runs: list[dict[Stage, list[Sequence[float]]]] = []

    def __call__(self, stage: Stage, sizes: Sizes, plan: MemoryPlan) -> Watch:
        self.stages[stage] = sizes, plan
        return Watch(on_times=lambda seconds: self.runs[-1].setdefault(stage, []).append(seconds))

    def steps(self) -> tuple[ProfiledStep, ...]:
        rows: list[tuple[float, dict[str, Any]]] = []
        for stage, (sizes, plan) in self.stages.items():
            if not (timed := [run[stage] for run in self.runs if stage in run]):
                continue
            medians = np.median([np.sum(turns, 0) for turns in timed], 0).tolist()
            lives = plan.layout.live[stage.first_step :] + [0] * len(medians)
            for step, seconds, live in zip(stage.program.steps, medians, lives):
                fields = {
                    "nodes": tuple(origin.name for origin in step.origins),
                    "operators": tuple(origin.operator for origin in step.origins),
                    "flops": sizes(step.flops()) * len(timed[0]),
                }
                rows.append((seconds, {**fields, "backend": stage.backend, "kernel": step.kernel, "live_bytes": live}))
        total = sum(seconds for seconds, _ in rows) or 1
        return tuple(ProfiledStep(seconds=seconds, share=seconds / total, **fields) for seconds, fields in rows)


def profile(
    model: Model,
    inputs: Mapping[str, Any],
    *,
    backends: Sequence[str] = ("cpu", "reference"),
    threads: int | None = None,
    precision: str = "float32",
    seconds: float = 1.0,
) -> Profile:
    """Run the model for about `seconds`, with the kernels and the plan that `compile` gives for these options."""
    if not isinstance(model, Model):
        raise error(f"a {type(model).__name__} cannot be profiled", "give the Model that dunnock.load returns")
    if not isinstance(seconds, numbers.Real) or not 0 <= seconds < math.inf:
        raise error(f"seconds must be finite and not negative, but is {seconds!r}", "give a number such as 2")
    session = with_random_weights(model).compile(backends=backends, threads=threads, precision=precision)
    stopwatch = _Stopwatch()
    unwatched: list[float] = []
    session.run(inputs)  # A staged model is compiled here.
    deadline = perf_counter() + seconds
    while len(unwatched) < _LEAST_RUNS or perf_counter() < deadline:  # In turns, so that both meet the same machine.
        watch(session, None)
        unwatched += _time_runs(session, inputs, seconds / _TURNS / 2, [])
        watch(session, stopwatch)
        _time_runs(session, inputs, seconds / _TURNS / 2, stopwatch.runs)
    low, middle, high = statistics.quantiles(unwatched, method="inclusive")
    return Profile(steps=stopwatch.steps(), run_seconds=middle, runs=len(unwatched), spread=(high - low) / middle)


def _time_runs(session: Session, inputs: Mapping[str, Any], seconds: float, records: list[Any]) -> list[float]:
    """Each run has a fresh entry in `records`. The first binds the plan, and does not count."""
    times, first, deadline = list[float](), len(records), perf_counter() + seconds
    while len(times) < 2 or (perf_counter() < deadline and len(times) < _MOST_RUNS_A_TURN):
        records.append({})
        start = perf_counter()
        session.run(inputs)
        times.append(perf_counter() - start)
    del records[first]
    return times[1:]
