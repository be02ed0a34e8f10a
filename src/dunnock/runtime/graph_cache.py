"""The compiled graphs of one staged session. Equal graphs, such as the turns of a loop, share one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from dunnock.runtime.compiled_graph import CompiledGraph
from dunnock.runtime.program import Arena, CompiledProgram
from dunnock.runtime.program_store import ProgramStore

if TYPE_CHECKING:
    from dunnock.ir.graph import Graph
    from dunnock.ir.values import Constant

_MOST_GRAPHS = 128
_MOST_COPIES, _SPARE_BYTES = 4, 256 * 10**6


class GraphCache:
    def __init__(self, store: ProgramStore) -> None:
        self.arena = Arena()
        self._store = store
        self.clear()

    def clear(self) -> None:
        self._kept: dict[Hashable, tuple[CompiledProgram, str | None]] = {}
        self._stored: dict[str, CompiledProgram] = {}
        self._weights_seen: set[Constant] = set()
        self._first_bytes = self._repeated_bytes = 0

    def __iter__(self) -> Iterator[CompiledGraph]:
        programs = dict.fromkeys([*self._stored.values(), *(program for program, _ in self._kept.values())])
        return (program.compiled for program in programs)

    @property
    def is_full(self) -> bool:
        """Each compiled graph packs its own weights, so the copies are bounded as well as the count."""
        return len(self._kept) > _MOST_GRAPHS or self._repeated_bytes > _SPARE_BYTES + _MOST_COPIES * self._first_bytes

    def stored(self, name: str) -> CompiledProgram | None:
        if name not in self._stored and (found := self._store.find(name)) is not None:
            self._stored[name] = CompiledProgram(found[0], self.arena)
        return self._stored.get(name)

    def get(
        self, key: Hashable, graph: Callable[[], Graph], weights: Sequence[Constant], name: str | None
    ) -> tuple[CompiledProgram, str | None]:
        """Gives the name that it is stored under too. That is `name`, unless an equal graph came before."""
        if key not in self._kept:
            store = self._store
            draft = lambda: (CompiledGraph(graph(), store.backends, store.hints, is_draft=True), None)  # noqa: E731
            self._kept[key] = CompiledProgram(compiled := store.compile(name, draft)[0], self.arena), name
            self._count_weights(compiled, weights)
        return self._kept[key]

    def _count_weights(self, compiled: CompiledGraph, weights: Sequence[Constant]) -> None:
        repeated = sum(weight.data.nbytes for weight in weights if weight in self._weights_seen)
        repeated = compiled.weight_bytes * repeated // max(sum(weight.data.nbytes for weight in weights), 1)
        self._repeated_bytes += repeated
        self._first_bytes += compiled.weight_bytes - repeated
        self._weights_seen.update(weights)
