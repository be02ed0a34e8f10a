"""Models whose graph depends on what they are given: a rank, an axis or a sequence that only a run can tell.

Such a model is built in stages. Each stage holds all that can be built so far, and asks for the values that it lacks.
The runtime computes them, and resumes the import with the answers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dunnock.ir.dims import Dim, names_in
from dunnock.ir.errors import Origin, Problem, quoted
from dunnock.ir.graph import ancestry
from dunnock.ir.module import Declared, OpenGraph
from dunnock.ir.values import Constant, Extents, Value
from dunnock.ops.primitives.sources import Input

Item: TypeAlias = "Value | tuple[Item, ...] | None"
"""A tensor, a sequence, or an optional that holds nothing. One that holds something is that thing."""


class Turn(Constant):
    """The number of a loop's turn, which the runtime may pass as an input in order to compile the body only once."""


def tensors_in(item: Item) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    for part in item if isinstance(item, tuple) else ():
        yield from tensors_in(part)


def map_item(item: Item, change: Callable[[Value], Value]) -> Item:
    if isinstance(item, tuple):
        return tuple(map_item(part, change) for part in item)
    return None if item is None else change(item)


@dataclass(frozen=True)
class Question:
    value: Value
    origin: Origin | None
    """The node that asks."""


@dataclass(frozen=True)
class Stage:
    questions: tuple[Question, ...]
    waiting: frozenset[Value]
    """What later stages may read."""
    outputs: dict[str, Item]
    """Filled once there are no questions."""
    resume: Callable[[Mapping[Value, Value]], Stage]
    """Takes a constant for each question."""


@dataclass(frozen=True, eq=False)
class StagedGraph(OpenGraph):
    """An open graph, with the means to build it in stages as a run answers its questions."""

    start: Callable[[Mapping[str, Item]], Stage]
    """Takes an item for each input, each state, and `RUN_NUMBER`. The last stage gives the next states too."""


def obstacle_of(questions: Sequence[Question], inputs: Mapping[str, Declared]) -> Problem:
    """Names the first node that asks, and the inputs whose values or shapes would answer it."""
    origin = questions[0].origin
    nodes = ancestry(question.value for question in questions if question.origin == origin)
    read = {node.op.name for node in nodes if isinstance(node.op, Input)}
    sizes = _names_in(extent for node in nodes if isinstance(node.op, Extents) for extent in node.op.values)
    by_value = [name for name in inputs if name in read]
    by_shape = [name for name, end in inputs.items() if name not in read and sizes & _names_in(end.shape or ())]
    return needing(by_value, by_shape, "this node").at(origin)


def _names_in(extents: Iterable[Dim]) -> set[str]:
    return {name for extent in extents for name in names_in(extent)}


def needing(by_value: Sequence[str], by_shape: Sequence[str], subject: str) -> Problem:
    needs, arguments, options = list[str](), list[str](), list[str]()
    for kind, placeholder, names in (("value", "VALUE", by_value), ("shape", "SIZES", by_shape)):
        if names:
            needs.append(f"the {kind} of {quoted(names)}")
            arguments.append(f"{kind}s={{{', '.join(f'{name!r}: ...' for name in names)}}}")
            options.extend(f"--{kind} {name}={placeholder}" for name in names)
    if not needs:
        cause = f"{subject} needs a value that only a run can give, such as a state or a random number"
        return Problem(cause=cause, remedy="export the model with that value fixed")
    return Problem(
        cause=f"{subject} needs {' and '.join(needs)}",
        remedy=f"call model.specialize({', '.join(arguments)}), or pass {' '.join(options)}",
    )
