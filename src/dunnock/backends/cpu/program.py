"""A lowered graph with its code and weights in place. It needs no compiler to run."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from dunnock.backends import pages
from dunnock.backends.cpu.generic import generalize
from dunnock.backends.cpu.image import Base, Image
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.cpu.lowering.graph import Lowered
from dunnock.backends.cpu.native.executor import Record
from dunnock.backends.cpu.native.pool import Executor
from dunnock.backends.cpu.native.runs import Runs
from dunnock.backends.cpu.step_table import StepTable, block_offsets
from dunnock.backends.cpu.target import VectorUnit
from dunnock.backends.lowering.views import Activation, Measured, Storage, View, Weight
from dunnock.backends.protocol import ALIGNMENT, Binder, Buffer, Executable, Stop, Watch, aligned
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.errors import DunnockError, Origin, located
from dunnock.ir.types import INT64, Array

_LEAST_CHUNK_WORK = 4000
"""Handing out less than this costs more than it saves."""
_MOST_CHUNKS_PER_THREAD = 8
"""More chunks even out the threads' finishing times; fewer cost less to hand out."""
_WORK_BETWEEN_PAUSES = 200_000_000
"""About a twentieth of a second."""
_FILL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class Code(Protocol):
    """Linked functions, which are freed with this object."""

    addresses: dict[str, int]


Linker = Callable[[Mapping[str, Callable[[str], str]]], tuple[Code, Executor]]
"""Is given what writes each function's IR, by its description."""


@dataclass(frozen=True)
class _Call:
    """A step that writes something. `function` is the number of its kernel's code."""

    kernel: Kernel
    function: int
    operands: list[View]
    extents: tuple[Dim, ...]
    elements: Dim
    origins: tuple[Origin, ...]


def _place_weights(weights: Sequence[Weight]) -> dict[Storage, Array]:
    """One block holds them in the order of use, so that reading ahead runs on from each layer into the next."""
    block = pages.allocate(sum(aligned(weight.size) for weight in weights if weight.shared is None))
    placed: dict[Storage, Array] = {}
    for weight in weights:
        if weight.shared is None:
            placed[weight], block = block[: weight.size], block[aligned(weight.size) :]
            weight.fill(placed[weight])
        else:
            placed[weight] = weight.shared
    return placed


def _chunks(tasks: Dim, work: Dim, threads: int) -> Dim:
    """A multiple of the threads, unless there is too little work for them all."""
    if threads == 1:
        return dims.minimum(tasks, 1)
    wanted = dims.minimum(work // _LEAST_CHUNK_WORK, threads * _MOST_CHUNKS_PER_THREAD)
    return dims.minimum(tasks, dims.maximum(wanted // threads * threads, dims.minimum(wanted, threads), 1))


class CpuProgram:
    """The table of addresses holds the inputs and outputs, the table of steps, other storage, and the functions."""

    def __init__(self, lowered: Lowered, unit: VectorUnit, threads: int, stop: Stop, link: Linker) -> None:
        """Steps that differ only in their dynamic extents share one function. No code is generated yet."""
        self._threads = threads
        self._stop = stop
        self._link = link
        self._ends = lowered.ends
        self._updates_inputs = lowered.updates_inputs
        self.steps = lowered.infos
        functions: dict[Kernel, int] = {}
        self._writers: dict[str, Callable[[str], str]] = {}
        self._calls: list[_Call | None] = []
        for step in lowered.steps:
            if step.elements == 0:
                self._calls.append(None)
                continue
            generic = generalize(step.kernel, len(step.operands))
            if generic.kernel not in functions:
                functions[generic.kernel] = len(self._writers)
                self._writers[repr(generic.kernel)] = partial(generic.source, unit=unit)
            function = functions[generic.kernel]
            self._calls.append(
                _Call(step.kernel, function, step.operands, generic.extents, step.elements, step.origins)
            )
        touched = dict.fromkeys(view.storage for step in lowered.steps for view in step.operands)
        self._weights = [each for each in touched if isinstance(each, Weight)]
        self._measured = [each for each in touched if isinstance(each, Measured)]
        self._activations = {each: each.buffer for each in touched if isinstance(each, Activation) and each.buffer}
        self._debug_taps = [each for each in lowered.debug_taps if each.view.storage in touched]
        self.buffers = list(self._activations.values())
        self.weight_bytes = sum(weight.size for weight in self._weights)
        scratches = dict.fromkeys(call.kernel.scratch_bytes for call in self._calls if call)
        self.scratch_sizes = [threads * dims.round_up(size, ALIGNMENT) for size in scratches]

    def _table(
        self, bases: Mapping[Storage, tuple[int, int]], table_place: int, first_function: int, fixed: Mapping[str, int]
    ) -> StepTable:
        """The records of all steps, the work of each, and their arguments.

        `bases` gives each storage a place among the addresses and an offset from it. `fixed` sizes are filled in.
        """
        bind = functools.cache(partial(dims.substitute, sizes=fixed)) if fixed else lambda dim: dim
        chunks = functools.cache(partial(_chunks, threads=self._threads))
        calls = self._calls
        word_count = sum(2 * len(call.operands) + len(call.extents) for call in calls if call)
        word_count += (len(Record) + 1) * len(calls)
        blocks = [dims.map_dims(each.op, bind) for each in self._measured]
        offsets = block_offsets(word_count, blocks)
        bases = {**bases, **{each: (table_place, offset) for each, offset in zip(self._measured, offsets)}}
        records: list[Dim] = []
        works: list[Dim] = []
        arguments: list[Dim] = []
        for call in calls:
            distance = (len(Record) + 1) * len(calls) - len(records) + len(arguments)
            if call is None:
                records += [0, 0, 0, distance]
                works.append(0)
                continue
            tasks = bind(call.kernel.tasks) * dims.at_least(bind(call.elements), 1)
            works.append(bind(call.kernel.work))
            records += [first_function + call.function, tasks, chunks(tasks, works[-1]), distance]
            for view in call.operands:
                place, offset = bases[view.storage]
                arguments += [place, offset + bind(view.offset) * view.dtype.itemsize]
            arguments += map(bind, call.extents)
        return StepTable([*records, *works, *arguments], blocks)

    def finish(self) -> None:
        self._stored: list[Storage] = [*self._weights, *self._activations]
        table_place = len(self._ends)
        bases = {each: (place, 0) for place, each in enumerate(self._ends)}
        bases |= {each: (place, 0) for place, each in enumerate(self._stored, table_place + 1)}
        self._steps_table = table = self._table(bases, table_place, table_place + 1 + len(self._stored), {})
        fill = {table.source("fill"): table.source} if table.stores.size else {}
        self._code, self._executor = self._link(self._writers | fill)
        self._fill = _FILL(list(self._code.addresses.values())[-1]) if fill else None
        self._placed = _place_weights(self._weights)
        for weight in self._weights:
            weight.release()
        self._writers = {}

    def place(self, memory: Mapping[Buffer, Array], scratch: Array) -> Binder:
        arrays = self._placed | {each: memory[buffer] for each, buffer in self._activations.items()}
        stored = (arrays[each].ctypes.data for each in self._stored)
        addresses = np.array([*[0] * (len(self._ends) + 1), *stored, *self._code.addresses.values()], INT64)
        return partial(self._bind, arrays, addresses, scratch)

    def _bind(
        self, arrays: Mapping[Storage, Array], addresses: Array, scratch: Array, sizes: Sizes, watch: Watch | None
    ) -> Executable:
        """All that a new size costs: a copy of the table, and one call that fills it."""
        table = self._steps_table.template.view(INT64).copy()
        if self._fill is not None:
            leaves = np.array([sizes.of_atom(atom) for atom in self._steps_table.leaves], INT64)
            stores = self._steps_table.stores
            self._fill(leaves.ctypes.data, table.ctypes.data, stores.ctypes.data, len(stores))
        addresses = addresses.copy()
        addresses[len(self._ends)] = table.ctypes.data
        count = len(self._calls)
        explain = partial(self._explain_fault, sizes)
        runs = Runs(
            self._executor, table, count, addresses, scratch, self._threads, self._stop, explain, alive=(self, arrays)
        )
        if watch is None:
            return runs.whole([] if self._updates_inputs else _pauses(table[len(Record) * count :][:count]))
        if watch.on_times is not None:
            return runs.timed(watch.on_times)

        def show(steps: int, ends: Sequence[Array]) -> None:
            held = {**arrays, **dict(zip(self._ends, ends))}
            for each in self._debug_taps:
                if watch.on_tensor and each.steps == steps:
                    watch.on_tensor(each.labels, each.view.within(held[each.view.storage], sizes))

        return runs.stepwise(show)

    def image(self, fixed: Mapping[str, int], offsets: Mapping[Buffer, int]) -> Image:
        """In place of `finish` and `place`. `offsets` are in the arena."""
        bases = {each: (place, 0) for place, each in enumerate(self._ends, len(Base))}
        bases |= {each: (Base.ARENA, offsets[buffer]) for each, buffer in self._activations.items()}
        weights = bytearray()
        for weight, block in _place_weights(self._weights).items():
            bases[weight] = (Base.WEIGHTS, len(weights))
            weights += block.tobytes().ljust(aligned(block.nbytes), b"\0")
        table = self._table(bases, Base.TABLE, len(Base) + len(self._ends), fixed)
        can_fault = [call is not None and call.kernel.can_fault for call in self._calls]
        return Image(self._writers, table, can_fault, bytes(weights), len(self._ends))

    def _explain_fault(self, sizes: Sizes, step: int, value: int) -> DunnockError:
        call = self._calls[step]
        assert call is not None
        failure = call.kernel.explain_fault(value, sizes)
        return type(failure)(*located(failure, next(iter(call.origins), None)).problems)


def _pauses(works: Array) -> list[int]:
    """The steps before which Python gets a turn to notice Ctrl-C."""
    if works.sum() <= _WORK_BETWEEN_PAUSES:
        return []
    spans = np.cumsum(works[:-1]) // _WORK_BETWEEN_PAUSES
    return (np.flatnonzero(np.diff(spans, prepend=0)) + 1).tolist()
