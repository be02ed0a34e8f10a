"""A session's memory on the device, and where one program's tensors lie in it."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyopencl as cl

from dunnock.backends.lowering.views import Activation, Measured, Storage
from dunnock.backends.opencl.device import Device
from dunnock.backends.planner import plan_layout
from dunnock.backends.protocol import ALIGNMENT, aligned
from dunnock.ir.dims import Dim, Sizes, round_up
from dunnock.ir.errors import DunnockError, error

FAULT_BYTES = 16


class Memory:
    """All the programs of a session share its queue, and its one arena. That is several buffers where it must be."""

    def __init__(self, device: Device) -> None:
        self.device, self.queue = device, cl.CommandQueue(device.context)
        self._weight_bytes = 0
        self.arena: list[Any] = []

    def _too_large(self, size: int, subject: str) -> DunnockError:
        device = self.device
        return error(
            f"the model's {subject} take {size:,} bytes, and {device.name!r} has {device.memory_bytes:,}, "
            f"in blocks of at most {device.most_block_bytes:,}",
            "use smaller inputs, a quantised model or precision='float16', or run it on 'cpu'",
        )

    def _allocate(self, size: int, subject: str, flags: int) -> Any:
        if size > self.device.most_block_bytes:
            raise self._too_large(size, subject)
        if size + self._weight_bytes > self.device.memory_bytes:
            raise self._too_large(size + self._weight_bytes, subject)
        return cl.Buffer(self.device.context, flags, max(size, 1))

    def weights(self, size: int) -> Any:
        block = self._allocate(size, "weights", cl.mem_flags.READ_ONLY)
        self._weight_bytes += size
        return block

    def lasting(self, size: int) -> Any:
        block = self._allocate(size, "weights and state", cl.mem_flags.READ_WRITE)
        self._weight_bytes += size
        return block

    def tensor(self, size: int) -> Any:
        return self._allocate(size, "activations", cl.mem_flags.READ_WRITE)

    def reserve(self, sizes: Sequence[int]) -> None:
        """The list is another once any buffer has grown."""
        held = [buffer.size for buffer in self.arena]
        wanted = [max(pair) for pair in itertools.zip_longest(sizes, held, fillvalue=1)]
        if wanted != held:
            if sum(wanted) + self._weight_bytes > self.device.memory_bytes:
                raise self._too_large(sum(wanted), "activations")
            self.arena = [
                self.arena[bank] if held[bank : bank + 1] == [size] else self.tensor(size)
                for bank, size in enumerate(wanted)
            ]


class Place(NamedTuple):
    bank: int
    offset: int


class Banks:
    """Cuts one range of offsets into buffers of at most `limit` bytes, through no tensor.

    Tensors that overlap, being alive at different times, may come apart. That only takes more room.
    """

    def __init__(self, spans: Iterable[tuple[int, int]], limit: int) -> None:
        self.starts, self.sizes = [0], [0]
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            if end - self.starts[-1] > limit and start > self.starts[-1]:
                self.starts.append(start)
                self.sizes.append(0)
            self.sizes[-1] = max(self.sizes[-1], end - self.starts[-1])

    def place(self, offset: int) -> Place:
        bank = bisect.bisect_right(self.starts, offset) - 1
        return Place(bank, offset - self.starts[bank])

    def pieces(self, start: int, end: int) -> list[tuple[Place, slice]]:
        """Of a range in which no tensors overlap."""
        edges = [start, *(edge for edge in self.starts if start < edge < end), end]
        return [(self.place(low), slice(low, high)) for low, high in itertools.pairwise(edges)]


@dataclass(frozen=True)
class Offsets:
    """In order: what is uploaded, the report of a fault, what is downloaded, and all else.

    So one copy each way moves all that it must, and clears and fetches the report too.
    """

    of: dict[Storage, int]
    fault: int
    downloaded_end: int
    banks: Banks


def lay_out(
    uploaded: Sequence[tuple[Storage, Dim]],
    downloaded: Sequence[tuple[Storage, Dim]],
    resident: Sequence[tuple[Storage, Dim]],
    others: Sequence[Storage],
    sizes: Sizes,
    limit: int,
) -> Offsets:
    measured = [(each, len(each.op.values) * each.op.dtype.itemsize) for each in others if isinstance(each, Measured)]
    offsets: dict[Storage, int] = {}
    end, marks, spans = 0, [], []
    for part in ([*uploaded, *measured], [(Storage(), FAULT_BYTES), *downloaded], resident):
        for storage, size in part:
            offsets[storage], end = end, end + sizes(round_up(size, ALIGNMENT))
            spans.append((offsets[storage], end))
        marks.append(end)
    planned = {each.buffer: each for each in others if isinstance(each, Activation) and each.buffer}
    layout = plan_layout(list(planned), sizes)
    offsets |= {storage: end + layout.offsets[buffer] for buffer, storage in planned.items()}
    spans += [(offsets[each], offsets[each] + aligned(sizes(each.size))) for each in planned.values()]
    return Offsets(offsets, marks[0], marks[1], Banks(spans, limit))
