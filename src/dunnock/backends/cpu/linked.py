"""A CPU program with its code and weights in place. It needs no compiler, and can be pickled for any thread count."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dunnock.backends.cpu.native.code import Code, Library
from dunnock.backends.cpu.native.pool import executor_of
from dunnock.backends.cpu.native.runs import Runs
from dunnock.backends.cpu.native.words import Record
from dunnock.backends.protocol import ALIGNMENT, Binder, Buffer, Executable, Options
from dunnock.ir import dims
from dunnock.ir.deferred import Deferred
from dunnock.ir.dims import Atom, Dim, Sizes
from dunnock.ir.errors import DunnockError, Origin, located
from dunnock.ir.lazy import cached_property
from dunnock.ir.types import INT64, Array

if TYPE_CHECKING:
    from dunnock.backends.cpu.kernels.base import Kernel
    from dunnock.backends.watching import StepInfo, Watch

_LEAST_CHUNK_WORK = 4000
"""Handing out less than this costs more than it saves."""
_MOST_CHUNKS_PER_THREAD = 8
"""More chunks even out the threads' finishing times; fewer cost less to hand out."""
_WORK_BETWEEN_PAUSES = 200_000_000
"""About a twentieth of a second."""
_FILL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


def chunk_count(tasks: Any, work: Any, threads: int, algebra: Any = np) -> Any:
    """A multiple of the threads, unless there is too little work for them all. `algebra` is `np` or `dims`."""
    least, most = algebra.minimum, algebra.maximum
    if threads == 1:
        return least(tasks, 1)
    wanted = least(work // _LEAST_CHUNK_WORK, threads * _MOST_CHUNKS_PER_THREAD)
    return least(tasks, most(most(wanted // threads * threads, least(wanted, threads)), 1))


def scratch_for(sizes: Sequence[Dim], threads: int) -> list[Dim]:
    return [threads * dims.round_up(size, ALIGNMENT) for size in sizes]


class Table(NamedTuple):
    """Of a `StepTable`, what a run needs. Where there are `stores`, the program's last function fills them."""

    template: Array
    stores: Array
    leaves: list[Atom]
    step_count: int


class LinkedProgram:
    """The table of addresses holds the inputs and outputs, the table of steps, weights, buffers, and the functions."""

    def __init__(
        self,
        options: Options,
        code: tuple[Code, Code],
        table: Table,
        weights: Sequence[Array],
        buffers: Sequence[Buffer],
        scratches: Sequence[Dim],
        end_count: int,
        updates_inputs: bool,
        steps: Deferred[list[StepInfo]],
        faults: Deferred[dict[int, tuple[Kernel, Origin | None]]],
    ) -> None:
        """`code` is its own and the executor's. `scratches` are for one thread."""
        self._options = options
        self._code = code
        self._table = table
        self._weights = weights
        self.buffers = buffers
        self.scratch_sizes = scratch_for(scratches, options.threads)
        self.weight_bytes = sum(weight.nbytes for weight in weights)
        self._end_count = end_count
        self._updates_inputs = updates_inputs
        self._steps = steps
        self._faults = faults

    @property
    def steps(self) -> Sequence[StepInfo]:
        return self._steps.get()

    @cached_property
    def _library(self) -> Library:
        return Library(self._code[0])

    def finish(self) -> None:
        """All was done when it was linked."""

    def place(self, memory: Mapping[Buffer, Array], scratch: Array) -> Binder:
        return partial(self.bind, self.addresses(memory), memory, scratch)

    def addresses(self, memory: Mapping[Buffer, Array]) -> Array:
        stored = (array.ctypes.data for array in (*self._weights, *map(memory.__getitem__, self.buffers)))
        return np.array([*[0] * (self._end_count + 1), *stored, *self._library.addresses], INT64)

    def runs(self, addresses: Array, memory: Mapping[Buffer, Array], scratch: Array, sizes: Sizes) -> Runs:
        """All that a new size costs: a copy of the table, and one call that fills it."""
        template, stores, leaves, count = self._table
        table, threads = template.view(INT64).copy(), self._options.threads
        if stores.size:
            values = np.array([sizes.of_atom(atom) for atom in leaves], INT64)
            _FILL(self._library.addresses[-1])(values.ctypes.data, table.ctypes.data, stores.ctypes.data, len(stores))
        records = table[: count * len(Record)].reshape(count, len(Record))
        records[:, Record.CHUNKS] = chunk_count(records[:, Record.TASKS], _works(table, count), threads)
        addresses = addresses.copy()
        addresses[self._end_count] = table.ctypes.data
        executor, explain = executor_of(self._code[1]), partial(self._explain_fault, sizes)
        return Runs(executor, table, count, addresses, scratch, self._options, explain, alive=(self, memory))

    def bind(
        self, addresses: Array, memory: Mapping[Buffer, Array], scratch: Array, sizes: Sizes, watch: Watch | None
    ) -> Executable:
        runs = self.runs(addresses, memory, scratch, sizes)
        if watch is not None and (pause := watch.on_step) is not None:
            return runs.stepwise(lambda *_: pause())
        if watch is not None:
            assert watch.on_times is not None, "only a program that was compiled here knows its tensors"
            return runs.timed(watch.on_times)
        return runs.whole([] if self._updates_inputs else _pauses(_works(runs.table, runs.steps)))

    def _explain_fault(self, sizes: Sizes, step: int, value: int) -> DunnockError:
        kernel, origin = self._faults.get()[step]
        failure = kernel.explain_fault(value, sizes)
        return type(failure)(*located(failure, origin).problems)


def _works(table: Array, count: int) -> Array:
    return table[len(Record) * count :][:count]


def _pauses(works: Array) -> list[int]:
    """The steps before which Python gets a turn to notice Ctrl-C."""
    if works.sum() <= _WORK_BETWEEN_PAUSES:
        return []
    spans = np.cumsum(works[:-1]) // _WORK_BETWEEN_PAUSES
    return (np.flatnonzero(np.diff(spans, prepend=0)) + 1).tolist()
