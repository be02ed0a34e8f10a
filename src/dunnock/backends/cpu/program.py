"""A lowered graph with its code and weights in place, and the table of steps for one set of sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from dunnock.backends import pages
from dunnock.backends.cpu.generic import generalize
from dunnock.backends.cpu.image import Base, Image
from dunnock.backends.cpu.jit.cache import cached_objects
from dunnock.backends.cpu.jit.compiler import Library
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.cpu.kernels.indexing import IndexingKernel
from dunnock.backends.cpu.lowering.graph import Lowered
from dunnock.backends.cpu.native.executor import Record
from dunnock.backends.cpu.native.pool import executor_for
from dunnock.backends.cpu.native.runs import Runs
from dunnock.backends.cpu.target import Target
from dunnock.backends.lowering.views import Activation, Measured, Storage, Weight
from dunnock.backends.protocol import Buffer, Executable, Stop, Watch, aligned
from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.errors import DunnockError, Origin, located
from dunnock.ir.types import Array
from dunnock.ops.primitives.indexing import index_error

_LEAST_CHUNK_WORK = 4000
"""Handing out less than this costs more than it saves."""
_MOST_CHUNKS_PER_THREAD = 8
"""More chunks even out the threads' finishing times; fewer cost less to hand out."""


_WORK_BETWEEN_PAUSES = 200_000_000
"""About a twentieth of a second."""


@dataclass(frozen=True)
class _Call:
    """A step, with all that it names replaced by places in the table of addresses."""

    kernel: Kernel
    function: int
    operand_count: int
    arguments: list[Dim]
    elements: Dim
    origins: tuple[Origin, ...]

    # A kernel derives these formulas whenever it is asked, which would be most of the cost of a new size.
    @cached_property
    def tasks(self) -> Dim:
        return self.kernel.tasks

    @cached_property
    def work(self) -> Dim:
        return self.kernel.work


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


class CpuProgram:
    """The table of addresses holds the inputs and outputs, the other storage, and then the functions."""

    def __init__(self, lowered: Lowered, target: Target, threads: int, stop: Stop) -> None:
        self._threads, self._target, self._stop = threads, target, stop
        touched = (view.storage for step in lowered.steps for view in step.operands)
        places = {storage: place for place, storage in enumerate(dict.fromkeys([*lowered.ends, *touched]))}
        functions: dict[Kernel, int] = {}
        self._writers: dict[str, Callable[[str], str]] = {}
        self._calls: list[_Call] = []
        for step in lowered.steps:
            if step.elements == 0:
                self._calls.append(_Call(step.kernel, 0, 0, [], 0, step.origins))
                continue
            generic = generalize(step.kernel, len(step.operands))
            if generic.kernel not in functions:
                functions[generic.kernel] = len(places) + len(self._writers)
                self._writers[repr(generic.kernel)] = partial(generic.source, unit=target.unit)
            words = [
                word for view in step.operands for word in (places[view.storage], view.offset * view.dtype.itemsize)
            ]
            arguments = [*words, *generic.extents]
            self._calls.append(
                _Call(
                    step.kernel, functions[generic.kernel], len(step.operands), arguments, step.elements, step.origins
                )
            )
        self._storage_count, self._end_count = len(places), len(lowered.ends)
        self._unplaced = {storage: place for storage, place in places.items() if isinstance(storage, Weight)}
        self._measured = {place: storage.op for storage, place in places.items() if isinstance(storage, Measured)}
        self._buffers = {
            place: storage.buffer
            for storage, place in places.items()
            if isinstance(storage, Activation) and storage.buffer
        }
        self._scratch_sizes = {call.kernel.scratch_bytes for call in self._calls if call.elements != 0}
        self._debug_taps = [
            (each, places[each.view.storage]) for each in lowered.debug_taps if each.view.storage in places
        ]
        self._updates_inputs = lowered.updates_inputs
        self.steps = lowered.infos
        self.buffers = list(self._buffers.values())
        self.weight_bytes = sum(weight.size for weight in self._unplaced)

    def finish(self) -> None:
        self._executor = executor_for(self._target)
        self._library = Library(cached_objects(self._writers, self._target), self._target)
        placed = _place_weights(list(self._unplaced))
        self._weights = {place: placed[weight] for weight, place in self._unplaced.items()}
        self._unplaced, self._writers = {}, {}  # They hold the model's own arrays.

    def scratch_bytes(self, sizes: Sizes) -> int:
        return self._threads * aligned(max(map(sizes, self._scratch_sizes), default=0))

    def bind(
        self, sizes: Sizes, memory: Mapping[Buffer, Array], scratch: Array, watch: Watch | None = None
    ) -> Executable:
        arrays = {
            **self._weights,
            **{place: sizes.bind(op).evaluate() for place, op in self._measured.items()},
            **{place: memory[buffer] for place, buffer in self._buffers.items()},
        }
        stored = (arrays[place].ctypes.data if place in arrays else 0 for place in range(self._storage_count))
        table = self._table(sizes)
        runs = Runs(
            self._executor,
            table,
            len(self._calls),
            np.array([*stored, *self._library.addresses.values()], np.int64),
            scratch[: self.scratch_bytes(sizes)],
            self._threads,
            self._stop,
            lambda step, value: _explain_fault(self._calls[step], value, sizes),
            alive=arrays,
        )
        if watch is None:
            return runs.whole([] if self._updates_inputs else self._pauses(sizes))
        if watch.on_times is not None:
            return runs.timed(watch.on_times)

        def show(steps: int, ends: Sequence[Array]) -> None:
            for each, place in self._debug_taps:
                if watch.on_tensor and each.steps == steps:
                    watch.on_tensor(
                        each.labels, each.view.within(arrays[place] if place in arrays else ends[place], sizes)
                    )

        return runs.stepwise(show)

    def image(self, sizes: Sizes, offsets: Mapping[Buffer, int]) -> Image:
        """In place of `finish` and `bind`. `offsets` are in the arena."""
        placed = _place_weights(list(self._unplaced))
        blocks = {place: placed[weight] for weight, place in self._unplaced.items()}
        blocks |= {place: sizes.bind(op).evaluate() for place, op in self._measured.items()}
        weights, aliases = (
            bytearray(),
            {place: (Base.ARENA, offsets[buffer]) for place, buffer in self._buffers.items()},
        )
        for place, block in blocks.items():
            aliases[place] = (Base.WEIGHTS, len(weights))
            weights += block.tobytes().ljust(aligned(block.nbytes), b"\0")
        table = self._table(sizes)
        for step, call in enumerate(self._calls):
            record = table[step * len(Record) :]
            record[Record.KERNEL] += len(Base) + self._end_count - self._storage_count if call.operand_count else 0
            for words in record[record[Record.ARGUMENTS] :][: 2 * call.operand_count].reshape(-1, 2):
                base, offset = aliases.get(words[0], (len(Base) + words[0], 0))
                words[:] = base, words[1] + offset
        can_fault = [isinstance(call.kernel, IndexingKernel) for call in self._calls]
        return Image(self._writers, table, can_fault, bytes(weights), self._end_count)

    def _pauses(self, sizes: Sizes) -> list[int]:
        """The steps before which Python gets a turn to notice Ctrl-C."""
        pauses, work = [], 0
        for step, call in enumerate(self._calls):
            if work > _WORK_BETWEEN_PAUSES:
                pauses.append(step)
                work = 0
            work += sizes(call.work) if call.elements != 0 else 0
        return pauses

    def _table(self, sizes: Sizes) -> Array:
        """The records of all steps, and then their arguments."""
        records: list[int] = []
        arguments: list[int] = []
        for call in self._calls:
            tasks = sizes(call.tasks) if sizes(call.elements) else 0
            distance = len(Record) * len(self._calls) - len(records) + len(arguments)
            records += [call.function, tasks, self._chunks(call, tasks, sizes), distance]
            arguments += map(sizes, call.arguments)
        return np.array(records + arguments, np.int64)

    def _chunks(self, call: _Call, tasks: int, sizes: Sizes) -> int:
        if self._threads == 1 or not tasks:
            return min(tasks, 1)
        chunks = min(sizes(call.work) // _LEAST_CHUNK_WORK, self._threads * _MOST_CHUNKS_PER_THREAD)
        return min(tasks, max(chunks - chunks % self._threads if chunks > self._threads else chunks, 1))


def _explain_fault(call: _Call, value: int, sizes: Sizes) -> DunnockError:
    assert isinstance(call.kernel, IndexingKernel), "no other kernel can fault"
    return located(index_error(value, sizes(call.kernel.extent)), next(iter(call.origins), None))
