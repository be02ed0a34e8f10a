"""Finds the fastest way to do a step within a memory budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from dunnock.backends.protocol import Backend
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import error
from dunnock.ir.graph import Graph
from dunnock.ir.values import Value
from dunnock.runtime.compiled_graph import CompiledGraph, MemoryPlan
from dunnock.train.modes import BATCH
from dunnock.train.recompute import Recomputer
from dunnock.train.step import StepGraphs

_SHRINK = 0.75
_SEGMENT_TRIES = 10
_LEAN_SEGMENTS = 6


@dataclass(frozen=True)
class Choice:
    """`micro_batch` is how many samples one run takes. With `accumulates`, a step may be several runs."""

    graph: Graph
    compiled: CompiledGraph
    micro_batch: int
    accumulates: bool

    def plan(self, sizes: Sizes) -> MemoryPlan:
        return self.compiled.plan(Sizes({**sizes.symbols, BATCH: self.micro_batch}))


def _droppings(recomputer: Recomputer) -> Iterator[dict[Value, int]]:
    """Ever shorter segments, and so ever more recomputing."""
    tried: list[dict[Value, int]] = [{}]
    yield {}
    for number in range(1, _SEGMENT_TRIES + 1):
        if (dropped := recomputer.segments(recomputer.saved_bytes * _SHRINK**number)) not in tried:
            tried.append(dropped)
            yield dropped


class Chooser:
    """Its choices are drafts. With `accumulates`, each can take a batch in parts."""

    def __init__(
        self, graphs: StepGraphs, backends: Sequence[Backend], sizes: Sizes, *, accumulates: bool, keeps: bool = False
    ) -> None:
        """With `keeps`, a device may hold the weights and the optimiser's state from step to step."""
        self._keeps = keeps
        self._graphs = graphs
        self._backends = backends
        self._accumulates = accumulates
        self._batch = sizes.symbols[BATCH]
        self._recomputer = graphs.recomputer(sizes)

    def _draft(self, dropped: dict[Value, int], micro_batch: int) -> Choice:
        accumulates = self._accumulates or micro_batch < self._batch
        graph = self._graphs.graph(self._recomputer.rewrite(dropped), in_micro_batches=accumulates)
        kept = dict.fromkeys(self._graphs.frozen) | {name: output for output, name in graph.updates.items()}
        compiled = CompiledGraph(graph, self._backends, is_draft=True, kept=kept if self._keeps else None)
        return Choice(graph, compiled, micro_batch, accumulates)

    def unbounded(self, micro_batch: int | None, *, is_lean: bool) -> Choice:
        """Takes `micro_batch` samples at a time, if that leaves the result the same."""
        dropped = self._recomputer.segments(self._recomputer.saved_bytes / _LEAN_SEGMENTS) if is_lean else {}
        is_whole = micro_batch is None or self._graphs.mixes_samples
        return self._draft(dropped, self._batch if is_whole else min(micro_batch or 1, self._batch))

    def _choices(self, bytes_of: Callable[[Choice], int]) -> Iterator[tuple[Choice, int]]:
        tried = []
        for dropped in _droppings(self._recomputer):
            choice = self._draft(dropped, self._batch)
            tried.append((bytes_of(choice), dropped))
            yield choice, tried[-1][0]
        if self._graphs.mixes_samples or self._batch == 1:
            return
        _, leanest = min(tried, key=lambda pair: pair[0])
        for dropped in [{}, leanest] if leanest else [{}]:
            draft = self._draft(dropped, 1)
            for micro_batch in dict.fromkeys(math.ceil(self._batch / count) for count in range(2, self._batch + 1)):
                choice = Choice(draft.graph, draft.compiled, micro_batch, True)
                yield choice, bytes_of(choice)

    def within(self, budget: int, bytes_of: Callable[[Choice], int]) -> Choice:
        least = math.inf
        for choice, total in self._choices(bytes_of):
            if total <= budget:
                return choice
            least = min(least, total)
        unit, size = ("MB", 10**6) if least >= 10**7 else ("kB", 10**3)
        raise error(
            f"a step cannot be done in {budget:,} bytes: the smallest budget that works is {int(least):,} bytes",
            f"give memory_budget='{math.ceil(least / size)}{unit}', "
            "or use a smaller batch_size, fewer trainable weights or swap=",
        )
