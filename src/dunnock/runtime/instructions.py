"""What a compiled graph is made of. A place is the number of a tensor: the inputs, the outputs, and then the rest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from dunnock.backends.protocol import Program
from dunnock.ir.dims import Dim
from dunnock.ir.errors import Origin
from dunnock.runtime.binding import Requirements


@dataclass(eq=False, repr=False)
class Stage:
    """Runs a back end's program. In the memory plan, its steps are numbered from `first_step`."""

    backend: str
    program: Program
    inputs: list[int]
    outputs: list[int]
    first_step: int


class FindSize(NamedTuple):
    """The dimension `name` takes the integer at `place`."""

    name: str
    place: int
    bound: Dim | None
    origin: Origin | None


@dataclass(eq=False, repr=False)
class Check:
    """Rules about sizes that hold only from here on: within a branch, or once a size is found."""

    requirements: Requirements


class Assign(NamedTuple):
    source: int
    destination: int


@dataclass(eq=False, repr=False)
class Jump:
    """Goes on at the instruction `target`, unless the boolean at the place `unless` holds."""

    unless: int | None = None
    target: int = -1


Instruction: TypeAlias = Stage | FindSize | Check | Assign | Jump
