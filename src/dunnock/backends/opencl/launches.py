"""Cuts a step into launches that are each too short for a watchdog, and keeps only a little work queued."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from dunnock.backends.protocol import Stop

WORK_OF_A_UNIT = 1 << 27
"""Multiply-adds in one launch. By estimate, a tenth of Panfrost's 500 ms on a small Mali's core."""
TURNS = 3
"""The place among a kernel's arguments of its first turn, which the last follows."""


@dataclass(frozen=True)
class Part:
    first_item: tuple[int]
    items: tuple[int]
    turns: tuple[np.int32, np.int32] | None
    work: int


@dataclass(frozen=True)
class Launch:
    """`banks` are the kernel's arguments that lie in the arena: the place of each, and its buffer's number."""

    kernel: Any
    group: tuple[int]
    parts: list[Part]
    banks: list[tuple[int, int]]


def parts_of(groups: int, group: int, turns: int, work: int, units: int) -> list[Part]:
    """By turns where the kernel has a serial loop, and otherwise by work-groups. No part leaves a unit idle."""
    count = -(-work // (WORK_OF_A_UNIT * max(min(units, groups), 1))) or 1
    if turns:
        size = -(-turns // count)
        spans = [(np.int32(first), np.int32(min(first + size, turns))) for first in range(0, turns, size)]
        return [Part((0,), (groups * group,), span, work // len(spans)) for span in spans]
    size = max(-(-groups // count), units)
    firsts = range(0, groups, size)
    return [Part((at * group,), (min(size, groups - at) * group,), None, work // len(firsts)) for at in firsts]


class Feeder:
    """What is queued cannot be called back. So one batch runs while the next waits, and a stop waits for only those."""

    def __init__(self, queue: Any, units: int, stop: Stop) -> None:
        self._queue, self._stop, self._batch = queue, stop, WORK_OF_A_UNIT * units
        self._queued = 0
        self._earlier: Any = None
        self.events: list[Any] = []

    def enqueue(self, launch: Launch) -> None:
        for part in launch.parts:
            self._stop.check()
            for place, turn in enumerate(part.turns or (), TURNS):
                launch.kernel.set_arg(place, turn)
            event = cl.enqueue_nd_range_kernel(self._queue, launch.kernel, part.items, launch.group, part.first_item)
            self.events.append(event)
            self._queued += part.work
            if self._queued >= self._batch:
                self._queue.flush()
                if self._earlier is not None:
                    self._earlier.wait()
                self._earlier, self._queued = event, 0
