"""What the function that maps one operation is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from dunnock.api.builder import GraphBuilder
from dunnock.api.builder.tensor import Tensor, known_elements, value_of
from dunnock.compat.nnrt.enums import OperationType
from dunnock.compat.nnrt.operations import Operation
from dunnock.compat.nnrt.table import TABLE
from dunnock.compat.nnrt.tensors import Entry
from dunnock.ir.errors import error
from dunnock.ir.graph import ancestry
from dunnock.ir.lazy import cached_property
from dunnock.ops.primitives.sources import Input


class NeedsValues(Exception):
    """A setting, such as an axis, follows from these inputs of the model."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


@dataclass
class Operands:
    """`stored` are the inputs as they are, and `declared` the outputs as the model describes them."""

    g: GraphBuilder
    operation: Operation
    stored: list[Tensor]
    declared: list[Entry]

    def __getitem__(self, name: str) -> Any:
        return self.operation[name]

    def needed(self, name: str) -> Any:
        if (value := self[name]) is None:
            raise error(f"it has no {TABLE[self.operation.type].parameters[name].tag.name}", "add that parameter")
        return value

    @cached_property
    def real(self) -> list[Tensor]:
        return [x if x.quantization is None else self.g.dequantize(x) for x in self.stored]

    @property
    def x(self) -> Tensor:
        return self.real[0]

    def elements(self, place: int) -> list[Any]:
        if (known := known_elements(self.stored[place])) is None:
            nodes = ancestry([value_of(self.stored[place])])
            raise NeedsValues({node.op.name for node in nodes if isinstance(node.op, Input)})
        return known

    def element(self, place: int) -> Any:
        if len(elements := self.elements(place)) != 1:
            raise error(f"its input {place} has {len(elements)} elements", "give it one")
        return elements[0]


Mapper: TypeAlias = Callable[[Operands], Tensor | Sequence[Tensor]]
M = TypeVar("M", bound=Mapper)
MAPPERS: dict[OperationType, Mapper] = {}


def maps(*types: OperationType) -> Callable[[M], M]:
    def register(mapper: M) -> M:
        MAPPERS.update(dict.fromkeys(types, mapper))
        return mapper

    return register
