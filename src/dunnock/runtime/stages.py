"""Builds and compiles the pieces of a staged model, from its importer's stages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.ir.graph import Graph, ancestry, copied
from dunnock.ir.lazy import cached_property
from dunnock.ir.module import Declared, Module
from dunnock.ir.runs import RUN_NUMBER
from dunnock.ir.types import Array, TensorType
from dunnock.ir.values import Constant, Extents, Value, constant
from dunnock.ops.control import DataSize, WithSizes
from dunnock.ops.primitives.sources import Input
from dunnock.passes.staging import Item, Stage, StagedGraph, Turn, tensors_in
from dunnock.runtime.binding import Signature
from dunnock.runtime.graph_cache import GraphCache
from dunnock.runtime.module_inputs import open_type
from dunnock.runtime.pieces import Measure, Piece
from dunnock.runtime.program import CompiledProgram

_MOST_TURNS_AS_INPUTS = 4


def _worth_keeping(stage: Stage, nodes: list[Value], held: Mapping[Value, int]) -> Iterator[Value]:
    """Of the nodes that run now, those that later stages may read. What follows from weights is left to fold there."""
    varying = set(held)
    varying.update(node for node in nodes if not varying.isdisjoint(node.inputs))
    wanted = set(stage.waiting).union(*(node.inputs for node in ancestry(stage.waiting, stop=varying)))
    return (node for node in nodes if (node in varying and node in wanted) or isinstance(node.op, DataSize))


class Frontier:
    """How far the import has come. `held` has the slots of the values that the inputs and earlier pieces give."""

    def __init__(self, stage: Stage, held: dict[Value, int], signature: Signature | None = None) -> None:
        self._stage = stage
        self._held = held
        self._signature = signature

    @staticmethod
    def first(module: Module, ranks: Mapping[str, Any]) -> Frontier:
        """For inputs of these ranks. The slots are their tensors, the run's number and the states."""
        assert isinstance(module.graph, StagedGraph)
        values: dict[str, Value] = {}

        def tensor(name: str, declared: Declared, rank: int) -> Value:
            return values.setdefault(name, Input(name, open_type(name, declared, rank))())

        items: dict[str, Item] = {}
        for name, declared in module.declared_inputs.items():
            if (given := ranks[name]) is None:
                items[name] = None
            elif declared.is_sequence:
                items[name] = tuple(tensor(f"{name}[{place}]", declared, part) for place, part in enumerate(given))
            else:
                items[name] = tensor(name, declared, given)
        signature = Signature({name: value.type for name, value in values.items()})
        for name, first in {RUN_NUMBER: np.zeros((), np.uint64), **module.states}.items():
            items[name] = values[name] = Input(name, TensorType(first.dtype, first.shape))()
        return Frontier(module.graph.start(items), {x: slot for slot, x in enumerate(values.values())}, signature)

    @cached_property
    def _work(self) -> tuple[list[Value], list[Value]]:
        """The nodes that run now, and those of them whose values are kept."""
        stage, held = self._stage, self._held
        if not stage.questions:
            outputs = [value for item in stage.outputs.values() for value in tensors_in(item)]
            return ancestry(outputs, stop=held), outputs
        asked = [question.value for question in stage.questions if not isinstance(question.value.op, Extents)]
        nodes = ancestry(asked, stop=held)
        return nodes, list(dict.fromkeys([*(x for x in asked if x not in held), *_worth_keeping(stage, nodes, held)]))

    @cached_property
    def _slots(self) -> dict[Value, int]:
        fresh = (value for value in dict.fromkeys(self._work[1]) if value not in self._held)
        return self._held | {value: slot for slot, value in enumerate(fresh, len(self._held))}

    def answered(self, answers: Sequence[Array]) -> Frontier:
        told = {question.value: constant(answer) for question, answer in zip(self._stage.questions, answers)}
        return Frontier(self._stage.resume(told), self._slots)

    def compile(self, graphs: GraphCache, name: str | None) -> tuple[Piece, CompiledProgram | None, str | None]:
        """Also gives the name that its program is stored under, which is `name` if it is new."""
        stage, slots, (nodes, outputs) = self._stage, self._slots, self._work
        turns = {node: node.op.data for node in nodes if isinstance(node.op, Turn)}
        # As inputs, they let the turns of a loop that its data ends share their code. Unrolled, they are better folded.
        turns = turns if stage.questions and len(turns) <= _MOST_TURNS_AS_INPUTS else {}
        given = self._held | {turn: -1 - number for number, turn in enumerate(turns)}
        read = [*(source for node in nodes if node not in turns for source in node.inputs), *outputs]
        inputs = [value for value in dict.fromkeys(read) if value in given]
        piece = Piece(
            inputs=[given[value] for value in inputs],
            outputs=[slots[value] for value in outputs],
            turns={given[turn]: data for turn, data in turns.items()},
            sizes={slots[value]: value.op.name for value in outputs if isinstance(value.op, DataSize)},
            questions=[_asking(question.value, slots) for question in stage.questions],
            forms={} if stage.questions else {name: _form(item) for name, item in stage.outputs.items()},
            signature=self._signature,
        )
        if not outputs:
            return piece, None, None
        # A definition computes nothing, so its count is given in its place.
        results = [WithSizes()(*x.inputs, x) if isinstance(x.op, DataSize) else x for x in outputs]
        return piece, *_program(graphs, inputs, ancestry(results, stop={*inputs}), results, name)


def _asking(value: Value, slots: Mapping[Value, int]) -> int | Measure:
    return Measure(value.op.values, value.op.shape, value.op.dtype) if isinstance(value.op, Extents) else slots[value]


def _form(item: Item) -> Any:
    return [_form(part) for part in item] if isinstance(item, tuple) else None if item is None else True


def _program(
    graphs: GraphCache, inputs: list[Value], nodes: list[Value], outputs: list[Value], name: str | None
) -> tuple[CompiledProgram, str | None]:
    """`nodes` are in order, and read only each other and `inputs`."""
    places = {value: place for place, value in enumerate([*inputs, *nodes])}
    key = (
        tuple(value.type for value in inputs),
        tuple((node.op, node.origins, *map(places.get, node.inputs)) for node in nodes),
        tuple(map(places.get, outputs)),
    )

    def graph() -> Graph:
        named = {str(place): Input(str(place), value.type)() for place, value in enumerate(inputs)}
        copies = copied(nodes, dict(zip(inputs, named.values())))
        return Graph(named, {str(place): copies[value] for place, value in enumerate(outputs)})

    return graphs.get(key, graph, [node.op for node in nodes if isinstance(node.op, Constant)], name)
