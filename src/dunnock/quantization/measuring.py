"""The size, the error and the speed of graphs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from time import perf_counter

import numpy as np

from dunnock.api.model import Model
from dunnock.ir.dims import Sizes
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.types import FLOAT32, Array, kind_of
from dunnock.ir.values import Value, data_of
from dunnock.ops.composites.quantization import Dequantize
from dunnock.passes.data_sizes import definitions_of
from dunnock.quantization.differences import Difference
from dunnock.quantization.provenance import tags_of
from dunnock.runtime.session import Session

Arrays = Mapping[str, Array]

_LEAST_TURNS, _RUNS_A_TURN = 3, 2
# A smaller loss, or one this short, may be noise.
_SLOWER_RATIO, _SLOWER_SECONDS = 1.2, 2e-6


def compile_graph(graph: Graph, threads: int | None) -> Session:
    """States become plain inputs and outputs, so that a run depends on no run before it."""
    return Model(Module(graph, {}, {})).compile(threads=threads)


def with_data_sizes(sizes: Sizes, graph: Graph, batches: Sequence[Arrays]) -> Sizes:
    """`sizes`, and for each extent that data decides, the largest that `batches` give it."""
    if not (definitions := definitions_of(graph)):
        return sizes
    counts = Graph(graph.inputs, {name: definition.inputs[0] for name, definition in definitions.items()})
    runs = list(map(compile_graph(counts, None).run, batches))
    return Sizes({**sizes.symbols, **{name: max(run[name].item() for run in runs) for name in definitions}})


def stored_bytes(nodes: Iterable[Value]) -> int:
    """Constants, and their scales."""
    total = 0
    for node in nodes:
        if (data := data_of(node)) is not None:
            total += data.nbytes
        elif isinstance(node.op, Dequantize):
            total += np.size(node.op.quantization.scale) * FLOAT32.itemsize
    return total


class OutputError:
    """How far a graph's worst output is from the float graph's, over all the batches.

    For floats that is the relative L2 error of the worst part, and for indices and flags, the share that differ.
    Each graph carries its own `states` from batch to batch, and they count only through the outputs.
    """

    def __init__(self, exact: Graph, batches: Sequence[Arrays], states: Sequence[str]) -> None:
        self._batches = batches
        self.states = states
        self._exact = compile_graph(exact, None)
        self.outputs = {name: value for name, value in exact.outputs.items() if name not in states}
        self.floats = {name: value for name, value in self.outputs.items() if kind_of(value.dtype) == "f"}
        tags = tags_of(self.floats)
        self._tags = compile_graph(Graph(exact.inputs, tags), None) if tags else None

    def __call__(self, graph: Graph) -> float:
        trial = Trial(self)
        session = compile_graph(graph, None)
        for batch, expected, tags in self.expectations():
            trial.add(session, batch, expected, tags)
        return trial.error()

    def expectations(self) -> Iterator[tuple[Arrays, Arrays, Arrays]]:
        """Each batch, with the float graph's outputs and their tags."""
        return ((batch, self._exact.run(batch), self._tags.run(batch) if self._tags else {}) for batch in self._batches)


class Trial:
    """One graph's way through the batches."""

    def __init__(self, judge: OutputError) -> None:
        self._judge = judge
        self._differences = {name: Difference() for name in judge.outputs}
        self._states: Arrays = {}

    def add(self, session: Session, batch: Arrays, expected: Arrays, tags: Arrays) -> None:
        found = session.run({**batch, **self._states})
        self._states = {name: found[name] for name in self._judge.states}
        for name, difference in self._differences.items():
            difference.add(found[name], expected[name], tags.get(name))

    def error(self) -> float:
        floats = self._judge.floats
        return max(each.error() if name in floats else each.share() for name, each in self._differences.items())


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
