"""The ways to walk one bound table of steps: whole, timed, or a step at a time."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dunnock.backends.cpu.native.pool import Executor
from dunnock.backends.cpu.native.words import Frame, Record
from dunnock.backends.protocol import ALIGNMENT, Executable, Options
from dunnock.ir.types import Array


def scratch_stride(size: int, threads: int) -> int:
    return size // threads // ALIGNMENT * ALIGNMENT


class Runs(NamedTuple):
    """`explain` gives the error for a step and the value at fault. `alive` is the memory that `addresses` points to."""

    executor: Executor
    table: Array
    steps: int
    addresses: Array
    scratch: Array
    options: Options
    explain: Callable[[int, int], Exception]
    alive: object

    def _column(self, word: Record) -> Array:
        return self.table[word : self.steps * len(Record) : len(Record)]

    def _between(self, first: int, last: int, clocks: Array | None = None) -> Executable:
        words = {
            Frame.STEPS: self.table.ctypes.data + 8 * first * len(Record),
            Frame.STEP_COUNT: last - first,
            Frame.ADDRESSES: self.addresses.ctypes.data,
            Frame.STOP: self.options.stop.word.ctypes.data,
            Frame.SCRATCH: self.scratch.ctypes.data,
            Frame.SCRATCH_STRIDE: scratch_stride(self.scratch.size, self.options.threads),
            Frame.CLOCKS: 0 if clocks is None else clocks.ctypes.data,
        }
        frame = np.array([words.get(word, 0) for word in Frame], np.int64)
        is_shared = self.options.threads > 1 and self._column(Record.CHUNKS).max(initial=0) > 1
        walk = self.executor.bound(frame, self.options.threads if is_shared else 1)

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            if (step := walk((*inputs, *outputs))) >= 0:
                self.options.stop.check()
                raise self.explain(first + step, int(frame[Frame.FAULT_VALUE]))

        return run

    def whole(self, pauses: Sequence[int]) -> Executable:
        """On the main thread, which alone takes signals, it returns to Python before each of the steps `pauses`."""
        unbroken = self._between(0, self.steps)
        if not pauses:
            return unbroken
        parts = list(itertools.starmap(self._between, itertools.pairwise([0, *pauses, self.steps])))

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            for part in parts if threading.current_thread() is threading.main_thread() else [unbroken]:
                part(inputs, outputs)

        return run

    def timed(self, report: Callable[[Sequence[float]], None]) -> Executable:
        clocks = np.zeros(self.steps + 1, np.int64)
        unbroken = self._between(0, self.steps, clocks)

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            unbroken(inputs, outputs)
            report((np.diff(clocks) / 1e9).tolist())

        return run

    def stepwise(self, show: Callable[[int, Sequence[Array]], None]) -> Executable:
        """`show` is told how many steps have run, and given the inputs and outputs."""
        steps = [self._between(step, step + 1) for step in range(self.steps)]

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            for done, step in enumerate(steps, start=1):
                step(inputs, outputs)
                show(done, (*inputs, *outputs))

        return run
