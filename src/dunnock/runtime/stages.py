"""One stage of a model that unfolds at run time, compiled: it computes the answers that choose the next."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.graph import ancestry
from dunnock.ir.types import Array, fingerprint
from dunnock.ir.values import Extents, Value, constant, extents
from dunnock.passes.staging import Question, Stage, Turn, tensors_in
from dunnock.runtime.graph_cache import GraphCache

_LEAST_NAMED_SIZE = 2
"""0, 1 and -1 have meanings of their own in shapes, so each gets a graph of its own."""
_MOST_TURNS_AS_INPUTS = 4


def _sign_if_named(number: int) -> int:
    return int(np.sign(number)) if _LEAST_NAMED_SIZE <= abs(number) < dims.LARGEST_SYMBOL else 0


def _worth_keeping(stage: Stage, nodes: list[Value], held: frozenset[Value]) -> Iterator[Value]:
    """Of the nodes that run now, those that later stages may read. What follows from weights is left to fold there."""
    varying = set(held)
    varying.update(node for node in nodes if not varying.isdisjoint(node.inputs))
    wanted = set(stage.waiting).union(*(node.inputs for node in ancestry(stage.waiting, stop=varying)))
    return (node for node in nodes if node in varying and node in wanted)


class CompiledStage:
    """`held` are the values that the inputs and earlier pieces give. `named` counts the dimensions that those named."""

    def __init__(self, stage: Stage, held: frozenset[Value], named: int, schedules: GraphCache) -> None:
        self.stage, self._named, self._schedules = stage, named, schedules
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
        self._program = schedules.get(self._inputs, nodes, self._outputs) if self._outputs else None

    def run(self, arrays: dict[Value, Array], symbols: dict[str, int]) -> list[Array]:
        """Compute this stage's values, and add them to `arrays`."""
        if self._program is None:
            return []
        arrays.update(self._turns)
        inputs = [arrays[value] for value in self._inputs]
        results = self._program.run(inputs, tuple(symbols.items()), lambda: Sizes(dict(symbols)))
        arrays.update(zip(self._outputs, results))
        return results

    def next(self, arrays: dict[Value, Array], symbols: dict[str, int]) -> CompiledStage:
        """The piece that the answers lead to. The sizes among them are added to `symbols`."""
        answers = [self._answer(question.value, arrays, symbols) for question in self.stage.questions]
        key: list[Hashable] = []
        sizes: list[int] = []
        for question, answer in zip(self.stage.questions, answers):
            if question.is_size:
                numbers = answer.ravel().tolist()
                key.append((answer.shape, *((sign,) if (sign := _sign_if_named(n)) else n for n in numbers)))
                sizes += [abs(number) - _LEAST_NAMED_SIZE for number in numbers if _sign_if_named(number)]
            else:
                key.append((answer.shape, fingerprint(answer)))
        names = [f"(size {self._named + place})" for place in range(len(sizes))]
        symbols.update(zip(names, sizes))
        if (piece := self.following.get(tuple(key))) is None:
            fresh = iter(names)
            told = {q.value: _as_value(q, answer, fresh) for q, answer in zip(self.stage.questions, answers)}
            piece = CompiledStage(self.stage.resume(told), self._held, self._named + len(names), self._schedules)
            self.following[tuple(key)] = piece
        return piece

    @staticmethod
    def _answer(value: Value, arrays: dict[Value, Array], symbols: dict[str, int]) -> Array:
        if isinstance(value.op, Extents):
            return Sizes(symbols).bind(value.op).evaluate()
        return arrays[value]


def _as_value(question: Question, answer: Array, names: Iterator[str]) -> Value:
    def element(number: int) -> Dim:
        sign = _sign_if_named(number)
        return (dims.symbol(next(names)) + _LEAST_NAMED_SIZE) * sign if sign else number

    if not question.is_size:
        return constant(answer.copy())
    return extents(tuple(map(element, answer.ravel().tolist())), answer.shape, answer.dtype)
