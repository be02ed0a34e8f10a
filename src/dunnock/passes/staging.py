"""Models whose graph depends on what they are given: a branch, an axis or a size that only a run can tell.

Such a model unfolds in stages. Each stage holds all that can be built so far, and asks for the values that it lacks.
The runtime computes them, and resumes the import with the answers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from dunnock.ir.dims import Shape
from dunnock.ir.module import Passthrough
from dunnock.ir.types import Array, DType
from dunnock.ir.values import Constant, Value

Item: TypeAlias = "Value | tuple[Item, ...] | None"
"""A tensor, a sequence, or an optional that holds nothing. One that holds something is that thing."""

RUN_NUMBER = "(run number)"
"""The name of a uint64 scalar that counts a session's runs. Random operators draw from it."""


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
class Declared:
    """An input or an output as the file describes it. What the file leaves open is None."""

    dtype: DType | None
    shape: Shape | None
    is_sequence: bool = False
    is_optional: bool = False


@dataclass(frozen=True)
class Question:
    value: Value
    is_size: bool
    """Whether named dimensions may stand for its elements, so that one graph serves all their values."""


@dataclass(frozen=True)
class Stage:
    questions: tuple[Question, ...]
    waiting: frozenset[Value]
    """What later stages may read."""
    outputs: dict[str, Item]
    """Filled once there are no questions."""
    resume: Callable[[Mapping[Value, Value]], Stage]
    """Takes a constant or an `Extents` node for each question."""


class Staged(Protocol):
    metadata: dict[str, str]

    @property
    def inputs(self) -> dict[str, Declared]: ...

    @property
    def outputs(self) -> dict[str, Declared]: ...

    @property
    def weights(self) -> dict[str, Array]: ...

    @property
    def states(self) -> dict[str, Array]:
        """Tensors kept between runs, with their first values. The last stage gives the next ones under these names."""

    @property
    def operator_counts(self) -> dict[str, int]: ...

    @property
    def original(self) -> Passthrough | None: ...

    @property
    def tensor_names(self) -> list[str]:
        """Of what its nodes compute, outside any branch or loop."""

    def with_outputs(self, names: Sequence[str]) -> Staged: ...

    def start(self, inputs: Mapping[str, Item]) -> Stage:
        """`inputs` holds an item for each declared input, each state, and `RUN_NUMBER`."""
