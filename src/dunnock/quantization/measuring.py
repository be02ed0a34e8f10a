"""The size, the error and the speed of graphs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from time import perf_counter

import numpy as np

from dunnock.api.model import Model
from dunnock.formats.imported import Imported
from dunnock.ir.graph import Graph, Value
from dunnock.ir.types import FLOAT32, FLOAT64, Array, kind_of, widened_dtype
from dunnock.ops.quantization import Dequantize
from dunnock.ops.sources import data_of
from dunnock.runtime.session import Session

Arrays = Mapping[str, Array]

_LEAST_TURNS, _RUNS_A_TURN = 3, 2
# A smaller loss, or one this short, may be noise.
_SLOWER_RATIO, _SLOWER_SECONDS = 1.2, 2e-6


def compile_graph(graph: Graph, threads: int | None) -> Session:
    """States become plain inputs and outputs, so that a run depends on no run before it."""
    return Model(Imported(graph, {}, {})).compile(threads=threads)


def stored_bytes(nodes: Iterable[Value]) -> int:
    """Constants, and their scales."""
    total = 0
    for node in nodes:
        if (data := data_of(node)) is not None:
            total += data.nbytes
        elif isinstance(node.op, Dequantize):
            total += np.size(node.op.quantization.scale) * FLOAT32.itemsize
    return total


def relative_error(noise: float, signal: float) -> float:
    """From two sums of squares. NaN counts as infinitely wrong."""
    if noise == 0:
        return 0.0
    return math.sqrt(noise / signal) if math.isfinite(noise) and 0 < signal < math.inf else math.inf


class OutputError:
    """How far a graph's worst output is from the float graph's, over all the batches.

    That is the relative L2 error for floats, and for indices and flags, the share that differ.
    """

    def __init__(self, exact: Graph, batches: Sequence[Arrays]) -> None:
        self._batches, self._exact = batches, compile_graph(exact, None)

    def __call__(self, graph: Graph) -> float:
        session = compile_graph(graph, None)
        sums = {name: np.zeros(2) for name in graph.outputs}
        for batch in self._batches:
            found = session.run(batch)
            for name, expected in self._exact.run(batch).items():
                sums[name] += _noise_and_signal(found[name], expected)
        errors = {name: relative_error(*pair) for name, pair in sums.items()}
        return max(error if kind_of(graph.outputs[name].dtype) == "f" else error**2 for name, error in errors.items())


def _noise_and_signal(found: Array, expected: Array) -> tuple[float, float]:
    if found.shape != expected.shape:
        return math.inf, 1
    if kind_of(expected.dtype) != "f":
        return int(np.count_nonzero(found != expected)), expected.size
    found, expected = (x.astype(widened_dtype(x.dtype), copy=False) for x in (found, expected))
    # What a mask sets to -inf or -3.4e38 is the same in both, and would drown every error.
    counted = (np.abs(expected) < math.sqrt(np.finfo(expected.dtype).max)) | (found != expected)
    counted &= ~(np.isnan(found) & np.isnan(expected))
    exact = expected[counted].astype(FLOAT64)
    with np.errstate(all="ignore"):
        return float(np.square(found[counted] - exact).sum()), float(np.square(exact).sum())


def best_seconds(before: tuple[Graph, Arrays], after: tuple[Graph, Arrays], seconds: float) -> tuple[float, float]:
    """The shortest run of each on one thread, taking turns. A loss must survive a longer second look."""
    runs = [(compile_graph(graph, 1), inputs) for graph, inputs in (before, after)]
    best = [math.inf, math.inf]
    for duration in (seconds, 5 * seconds):
        deadline, turns = perf_counter() + duration, 0
        while turns < _LEAST_TURNS or perf_counter() < deadline:
            for index, (session, inputs) in enumerate(runs):
                for _ in range(_RUNS_A_TURN):
                    start = perf_counter()
                    session.run(inputs)
                    best[index] = min(best[index], perf_counter() - start)
            turns += 1
        if best[1] <= best[0]:
            break
    return best[0], best[1]


def is_clearly_slower(before: float, after: float) -> bool:
    return after > _SLOWER_RATIO * before + _SLOWER_SECONDS
