"""The compiled graphs of one staged session. Equal graphs, such as the turns of a loop, share one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from dunnock.backends.protocol import Backend
from dunnock.ir.graph import Graph, copied
from dunnock.ir.values import Constant, Value
from dunnock.ops.primitives.sources import Input
from dunnock.runtime.compiled_graph import CompiledGraph
from dunnock.runtime.partition import Hints
from dunnock.runtime.program import Arena, CompiledProgram

_MOST_GRAPHS = 128
_MOST_COPIES, _SPARE_BYTES = 4, 256 * 10**6


class GraphCache:
    def __init__(self, backends: Sequence[Backend], hints: Hints) -> None:
        self.arena = Arena()
        self._backends, self._hints = backends, hints
        self.clear()

    def clear(self) -> None:
        self._kept: dict[Hashable, CompiledProgram] = {}
        self._weights_seen: set[Constant] = set()
        self._first_bytes = self._repeated_bytes = 0

    def __iter__(self) -> Iterator[CompiledGraph]:
        return (program.compiled for program in self._kept.values())

    @property
    def is_full(self) -> bool:
        """Each compiled graph packs its own weights, so the copies are bounded as well as the count."""
        return len(self._kept) > _MOST_GRAPHS or self._repeated_bytes > _SPARE_BYTES + _MOST_COPIES * self._first_bytes

    def get(self, inputs: list[Value], nodes: list[Value], outputs: list[Value]) -> CompiledProgram:
        """`nodes` are in order, and read only each other and `inputs`."""
        places = {value: place for place, value in enumerate([*inputs, *nodes])}
        key = (
            tuple(value.type for value in inputs),
            tuple((node.op, node.origins, *map(places.get, node.inputs)) for node in nodes),
            tuple(map(places.get, outputs)),
        )
        if key not in self._kept:
            compiled = CompiledGraph(_graph(inputs, nodes, outputs), self._backends, self._hints)
            self._kept[key] = CompiledProgram(compiled, self.arena)
            self._count_weights(compiled, nodes)
        return self._kept[key]

    def _count_weights(self, compiled: CompiledGraph, nodes: list[Value]) -> None:
        weights = [node.op for node in nodes if isinstance(node.op, Constant)]
        repeated = sum(weight.data.nbytes for weight in weights if weight in self._weights_seen)
        repeated = compiled.weight_bytes * repeated // max(sum(weight.data.nbytes for weight in weights), 1)
        self._repeated_bytes += repeated
        self._first_bytes += compiled.weight_bytes - repeated
        self._weights_seen.update(weights)


def _graph(inputs: list[Value], nodes: list[Value], outputs: list[Value]) -> Graph:
    named = {str(place): Input(str(place), value.type)() for place, value in enumerate(inputs)}
    copies = copied(nodes, dict(zip(inputs, named.values())))
    return Graph(named, {str(place): copies[value] for place, value in enumerate(outputs)})
