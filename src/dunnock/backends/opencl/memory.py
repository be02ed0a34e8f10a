"""A session's memory on the device, and where one program's tensors lie in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyopencl as cl

from dunnock.backends.lowering.views import Activation, Measured, Storage
from dunnock.backends.opencl.device import Device
from dunnock.backends.planner import plan_layout
from dunnock.backends.protocol import ALIGNMENT
from dunnock.ir.dims import Dim, Sizes, round_up
from dunnock.ir.errors import error

FAULT_BYTES = 16


class Memory:
    """All the programs of a session share its queue, and its one arena."""

    def __init__(self, device: Device) -> None:
        self.device, self.queue = device, cl.CommandQueue(device.context)
        self._weight_bytes = 0
        self.arena: Any = None

    def _allocate(self, size: int, subject: str, flags: int) -> Any:
        device = self.device
        if size > device.most_block_bytes or size + self._weight_bytes > device.memory_bytes:
            raise error(
                f"the model's {subject} take {size:,} bytes, and {device.name!r} has {device.memory_bytes:,}, "
                f"in blocks of at most {device.most_block_bytes:,}",
                "use smaller inputs, a quantised model or precision='float16', or run it on 'cpu'",
            )
        return cl.Buffer(device.context, flags, max(size, 1))

    def weights(self, size: int) -> Any:
        block = self._allocate(size, "weights", cl.mem_flags.READ_ONLY)
        self._weight_bytes += size
        return block

    def tensor(self, size: int) -> Any:
        return self._allocate(size, "activations", cl.mem_flags.READ_WRITE)

    def reserve(self, size: int) -> None:
        if self.arena is None or size > self.arena.size:
            self.arena = self.tensor(size)


@dataclass(frozen=True)
class Offsets:
    """In order: what is uploaded, the report of a fault, what is downloaded, and all else.

    So one copy each way moves all that it must, and clears and fetches the report too.
    """

    of: dict[Storage, int]
    fault: int
    downloaded_end: int
    size: int


def lay_out(
    uploaded: Sequence[tuple[Storage, Dim]],
    downloaded: Sequence[tuple[Storage, Dim]],
    resident: Sequence[tuple[Storage, Dim]],
    others: Sequence[Storage],
    sizes: Sizes,
) -> Offsets:
    measured = [(each, len(each.op.values) * each.op.dtype.itemsize) for each in others if isinstance(each, Measured)]
    offsets: dict[Storage, int] = {}
    end, marks = 0, []
    for part in ([*uploaded, *measured], [(Storage(), FAULT_BYTES), *downloaded], resident):
        for storage, size in part:
            offsets[storage], end = end, end + sizes(round_up(size, ALIGNMENT))
        marks.append(end)
    planned = {each.buffer: each for each in others if isinstance(each, Activation) and each.buffer}
    layout = plan_layout(list(planned), sizes)
    offsets |= {storage: end + layout.offsets[buffer] for buffer, storage in planned.items()}
    return Offsets(offsets, marks[0], marks[1], end + layout.size)
