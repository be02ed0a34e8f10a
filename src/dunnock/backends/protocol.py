"""What the runtime asks of a back end."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeAlias, runtime_checkable

import numpy as np

from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.errors import DunnockError
from dunnock.ir.types import Array

if TYPE_CHECKING:
    from dunnock.backends.watching import StepInfo, Watch
    from dunnock.ir.graph import Graph
    from dunnock.ir.values import Value

ALIGNMENT = 64


class Stopped(Exception):
    """A run ended early, as was asked."""


class HalfOverflow(DunnockError):
    """A number outgrew float16. The run changed nothing but its outputs, and may be repeated in float32."""


class Stop:
    """A flag that another thread raises, and that programs look at between their steps."""

    def __init__(self) -> None:
        self.word = np.zeros(1, np.int64)

    def check(self) -> None:
        if self.word[0]:
            raise Stopped


@dataclass(frozen=True, kw_only=True)
class Options:
    threads: int
    precision: str = "float32"
    stop: Stop = field(default_factory=Stop)
    computes_in_float16: bool = True
    """Whether that precision may go beyond storing weights. Gradients and state would drift."""


@dataclass(eq=False)
class Buffer:
    """A request for `size` bytes that are in use from step `first` to step `last`, both included."""

    size: Dim
    first: int
    last: int
    overwrites: list[Buffer] = field(default_factory=list)
    """Buffers of the same size whose place this one may take, if its first step is their last."""


Executable: TypeAlias = Callable[[Sequence[Array], Sequence[Array]], None]
"""Reads the inputs and fills the outputs: aligned C-contiguous arrays, in the order of the graph's."""


Binder: TypeAlias = Callable[[Sizes, "Watch | None"], Executable]


class Program(Protocol):
    """A compiled graph, good for all input sizes. It allocates no working memory, but asks for it."""

    @property
    def steps(self) -> Sequence[StepInfo]: ...

    @property
    def buffers(self) -> Sequence[Buffer]: ...

    @property
    def weight_bytes(self) -> int: ...

    @property
    def scratch_sizes(self) -> Sequence[Dim]:
        """It needs the largest of these, as memory that holds nothing from one step to the next."""

    def finish(self) -> None:
        """Do the slow part of compiling. All but `place` works before it."""

    def place(self, memory: Mapping[Buffer, Array], scratch: Array) -> Binder:
        """Fix the bytes that each buffer gets. They are enough for any sizes that are then bound."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def refusal(self, node: Value) -> str | None:
        """Why this back end cannot run `node`, or None if it can. To accept a composite is to claim it whole."""

    def compile(self, graph: Graph) -> Program:
        """`graph` holds only inputs, constants, extents and accepted nodes. Its outputs are distinct nodes.

        An output among its `updates` is given the same memory as that input.
        """

    def devices(self) -> list[dict[str, str | int]]:
        """A description of each device, with at least its "name"."""


@runtime_checkable
class DeviceProgram(Protocol):
    def device_bytes(self, sizes: Sizes) -> int:
        """Of the arena on its device, which the programs of one back end share."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
