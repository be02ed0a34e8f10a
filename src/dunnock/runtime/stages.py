"""One stage of a staged model, compiled: it computes the answers that choose the next."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from dunnock.ir.dims import Sizes
from dunnock.ir.graph import ancestry
from dunnock.ir.types import Array, fingerprint
from dunnock.ir.values import Extents, Value, constant
from dunnock.ops.control import DataSize, WithSizes
from dunnock.passes.staging import Stage, Turn, tensors_in
from dunnock.runtime.graph_cache import GraphCache

_MOST_TURNS_AS_INPUTS = 4


def _worth_keeping(stage: Stage, nodes: list[Value], held: frozenset[Value]) -> Iterator[Value]:
    """Of the nodes that run now, those that later stages may read. What follows from weights is left to fold there."""
    varying = set(held)
    varying.update(node for node in nodes if not varying.isdisjoint(node.inputs))
    wanted = set(stage.waiting).union(*(node.inputs for node in ancestry(stage.waiting, stop=varying)))
    return (node for node in nodes if (node in varying and node in wanted) or isinstance(node.op, DataSize))


class CompiledStage:
    """`held` are the values that the inputs and earlier pieces give."""

    def __init__(self, stage: Stage, held: frozenset[Value], graph_cache: GraphCache) -> None:
        self.stage = stage
        self._graph_cache = graph_cache
        self.following: dict[Hashable, CompiledStage] = {}
        if stage.questions:
            asked = [question.value for question in stage.questions if not isinstance(question.value.op, Extents)]
            nodes = ancestry(asked, stop=held)
            self._outputs = list(
                dict.fromkeys([*(v for v in asked if v not in held), *_worth_keeping(stage, nodes, held)])
            )
        else:
            self._outputs = [value for item in stage.outputs.values() for value in tensors_in(item)]
            nodes = ancestry(self._outputs, stop=held)
        turns = {node: node.op.data for node in nodes if isinstance(node.op, Turn)}
        # As inputs, they let the turns of a loop that its data ends share their code. Unrolled, they are better folded.
        self._turns = turns if stage.questions and len(turns) <= _MOST_TURNS_AS_INPUTS else {}
        nodes = [node for node in nodes if node not in self._turns]
        read = [*(source for node in nodes for source in node.inputs), *self._outputs]
        self._inputs = [value for value in dict.fromkeys(read) if value in held or value in self._turns]
        self._held = held.union(self._outputs)
        # A definition computes nothing, so its count is given in its place.
        results = [WithSizes()(*x.inputs, x) if isinstance(x.op, DataSize) else x for x in self._outputs]
        nodes = ancestry(results, stop={*self._inputs})
        self._program = graph_cache.get(self._inputs, nodes, results) if self._outputs else None

    def run(self, arrays: dict[Value, Array], symbols: dict[str, int]) -> list[Array]:
        """Compute this stage's values, and add them to `arrays`, and the sizes among them to `symbols`."""
        if self._program is None:
            return []
        arrays.update(self._turns)
        inputs = [arrays[value] for value in self._inputs]
        results = self._program.run(inputs, tuple(symbols.items()), lambda: Sizes(dict(symbols)))
        arrays.update(zip(self._outputs, results))
        symbols.update((x.op.name, arrays[x].item()) for x in self._outputs if isinstance(x.op, DataSize))
        return results

    def next(self, arrays: dict[Value, Array], symbols: dict[str, int]) -> CompiledStage:
        """The piece that the answers lead to."""
        answers = {question.value: self._answer(question.value, arrays, symbols) for question in self.stage.questions}
        key = tuple((answer.shape, fingerprint(answer)) for answer in answers.values())
        if key not in self.following:
            told = {value: constant(answer.copy()) for value, answer in answers.items()}
            self.following[key] = CompiledStage(self.stage.resume(told), self._held, self._graph_cache)
        return self.following[key]

    @staticmethod
    def _answer(value: Value, arrays: dict[Value, Array], symbols: dict[str, int]) -> Array:
        if isinstance(value.op, Extents):
            return Sizes(symbols).bind(value.op).evaluate()
        return arrays[value]
