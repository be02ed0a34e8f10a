"""Finds the fastest way to do a step within a memory budget."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dunnock.backends.protocol import Backend
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import error
from dunnock.ir.graph import Graph
from dunnock.ir.values import Value
from dunnock.runtime.compiled_graph import CompiledGraph, MemoryUse
from dunnock.train.modes import BATCH
from dunnock.train.step import StepGraphs

_SHRINK = 0.75
_SEGMENT_TRIES = 10


@dataclass(frozen=True)
class Choice:
    """`micro_batch` is how many samples one run takes."""

    graph: Graph
    compiled: CompiledGraph
    micro_batch: int

    def memory(self, sizes: Sizes) -> MemoryUse:
        """Its weights include the variables and all that the optimiser keeps."""
        planned = self.compiled.plan(Sizes({**sizes.symbols, BATCH: self.micro_batch})).memory
        state = sum(sizes(value.type.nbytes) for name, value in self.graph.inputs.items() if name in self.graph.updates)
        return replace(planned, weights=planned.weights + state)


def _droppings(graphs: StepGraphs) -> Iterator[dict[Value, int]]:
    """Ever shorter segments, and so ever more recomputing."""
    tried: list[dict[Value, int]] = [{}]
    yield {}
    for number in range(1, _SEGMENT_TRIES + 1):
        if (dropped := graphs.recomputer.segments(graphs.recomputer.saved_bytes * _SHRINK**number)) not in tried:
            tried.append(dropped)
            yield dropped


def _choices(graphs: StepGraphs, backends: Sequence[Backend], sizes: Sizes) -> Iterator[Choice]:
    batch, leanest = sizes.symbols[BATCH], None
    for dropped in _droppings(graphs):
        graph = graphs.graph(dropped, in_micro_batches=False)
        yield (choice := Choice(graph, CompiledGraph(graph, backends, is_draft=True), batch))
        leanest = min(leanest or (math.inf, dropped), (choice.memory(sizes).total, dropped), key=lambda pair: pair[0])
    if graphs.mixes_samples or leanest is None:
        return
    for dropped in [{}, leanest[1]] if leanest[1] else [{}]:
        graph = graphs.graph(dropped, in_micro_batches=True)
        compiled = CompiledGraph(graph, backends, is_draft=True)
        parts = dict.fromkeys(math.ceil(batch / count) for count in range(2, batch + 1))
        yield from (Choice(graph, compiled, micro_batch) for micro_batch in parts)


def choose(
    graphs: StepGraphs, backends: Sequence[Backend], sizes: Sizes, budget: int | None, micro_batch: int | None = None
) -> Choice:
    """With no budget, the batch is taken `micro_batch` samples at a time, if that leaves the result the same."""
    if budget is None and micro_batch is not None and micro_batch < sizes.symbols[BATCH] and not graphs.mixes_samples:
        graph = graphs.graph({}, in_micro_batches=True)
        return Choice(graph, CompiledGraph(graph, backends), micro_batch)
    least = math.inf
    for choice in _choices(graphs, backends, sizes):
        if budget is None or (total := choice.memory(sizes).total) <= budget:
            choice.compiled.finish()
            return choice
        least = min(least, total)
    unit, size = ("MB", 10**6) if least >= 10**7 else ("kB", 10**3)
    raise error(
        f"a step cannot be done in {budget:,} bytes: the smallest budget that works is {int(least):,} bytes",
        f"give memory_budget='{math.ceil(least / size)}{unit}', or use a smaller batch_size or fewer trainable weights",
    )
