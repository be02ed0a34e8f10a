"""What more the runtime asks of a back end that has memory of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from dunnock.backends.protocol import Backend, Program
from dunnock.ir.graph import Graph


@dataclass(eq=False)
class DeviceBuffer:
    """Holds a device's copy of a tensor for the other programs of that device."""

    held: Any = None


@dataclass(frozen=True)
class End:
    """An input or an output of a program. One that is not copied to or from the host is only in its device buffer."""

    is_copied: bool = True
    device_buffer: DeviceBuffer | None = None
    kept_as: int | None = None
    """The number of an input that the program may keep from run to run. On an output: it is that input's next value.

    A program that does keep them has a `recall`, which updates the host's arrays. The next run reads them again.
    """


@runtime_checkable
class DeviceBackend(Backend, Protocol):
    """A back end with memory of its own."""

    def compile_with_ends(self, graph: Graph, inputs: Sequence[End], outputs: Sequence[End]) -> Program: ...
