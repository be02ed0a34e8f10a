"""The ways to walk one bound table of steps: whole, timed, or a step at a time."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from dunnock.backends.cpu.native.executor import Frame, Record
from dunnock.backends.cpu.native.pool import Executor
from dunnock.backends.protocol import ALIGNMENT, Executable, Stop
from dunnock.ir.types import Array


def scratch_stride(size: int, threads: int) -> int:
    return size // threads // ALIGNMENT * ALIGNMENT


@dataclass
class Runs:
    """`explain` gives the error for a step and the value at fault. `alive` is the memory that `addresses` points to."""

    executor: Executor
    table: Array
    count: int
    addresses: Array
    scratch: Array
    threads: int
    stop: Stop
    explain: Callable[[int, int], Exception]
    alive: object = field(kw_only=True)

    def _column(self, word: Record) -> Array:
        return self.table[word : self.count * len(Record) : len(Record)]

    def _between(self, first: int, last: int, clocks: Array | None = None) -> Executable:
        words = {
            Frame.STEPS: self.table.ctypes.data + 8 * first * len(Record),
            Frame.STEP_COUNT: last - first,
            Frame.ADDRESSES: self.addresses.ctypes.data,
            Frame.STOP: self.stop.word.ctypes.data,
            Frame.SCRATCH: self.scratch.ctypes.data,
            Frame.SCRATCH_STRIDE: scratch_stride(self.scratch.size, self.threads),
            Frame.CLOCKS: 0 if clocks is None else clocks.ctypes.data,
        }
        frame = np.array([words.get(word, 0) for word in Frame], np.int64)
        is_shared = self.threads > 1 and self._column(Record.CHUNKS).max(initial=0) > 1
        walk = self.executor.bound(frame, self.threads if is_shared else 1)

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            if (step := walk((*inputs, *outputs))) >= 0:
                self.stop.check()
                raise self.explain(first + step, int(frame[Frame.FAULT_VALUE]))

        return run

    def whole(self, pauses: Sequence[int]) -> Executable:
        """On the main thread, which alone takes signals, it returns to Python before each of the steps `pauses`."""
        unbroken = self._between(0, self.count)
        if not pauses:
            return unbroken
        parts = list(itertools.starmap(self._between, itertools.pairwise([0, *pauses, self.count])))

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            for part in parts if threading.current_thread() is threading.main_thread() else [unbroken]:
                part(inputs, outputs)

        return run

    def timed(self, report: Callable[[Sequence[float]], None]) -> Executable:
        clocks = np.zeros(self.count + 1, np.int64)
        unbroken = self._between(0, self.count, clocks)

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            unbroken(inputs, outputs)
            report((np.diff(clocks) / 1e9).tolist())

        return run

    def stepwise(self, show: Callable[[int, Sequence[Array]], None]) -> Executable:
        """`show` is told how many steps have run, and given the inputs and outputs."""
        steps = [self._between(step, step + 1) for step in range(self.count)]

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            for done, step in enumerate(steps, start=1):
                step(inputs, outputs)
                show(done, (*inputs, *outputs))

        return run
