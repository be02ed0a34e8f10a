"""A lowered graph on its way to a `LinkedProgram`, or to an export's image."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dunnock.backends import pages
from dunnock.backends.cpu.generic import generalize
from dunnock.backends.cpu.image import Base, Image
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.cpu.linked import LinkedProgram, Table, chunk_count, scratch_for
from dunnock.backends.cpu.lowering.graph import Lowered
from dunnock.backends.cpu.native.code import Code
from dunnock.backends.cpu.native.words import Record
from dunnock.backends.cpu.step_table import StepTable, block_offsets
from dunnock.backends.cpu.target import VectorUnit
from dunnock.backends.lowering.views import Activation, Measured, Storage, View, Weight
from dunnock.backends.protocol import Binder, Buffer, Executable, Options, aligned
from dunnock.backends.watching import Watch
from dunnock.ir import dims
from dunnock.ir.deferred import Deferred
from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.errors import Origin
from dunnock.ir.types import Array

Linker = Callable[[Mapping[str, Callable[[str], str]]], tuple[Code, Code]]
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


class CpuProgram:
    """Pickled, it becomes its `LinkedProgram`. The pickler must write each `Weight` out, and give an array back."""

    def __init__(self, lowered: Lowered, unit: VectorUnit, options: Options, link: Linker) -> None:
        """Steps that differ only in their dynamic extents share one function. No code is generated yet."""
        self._options = options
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
        self._scratches = list(dict.fromkeys(call.kernel.scratch_bytes for call in self._calls if call))
        self.scratch_sizes = scratch_for(self._scratches, options.threads)

    def _table(
        self,
        bases: Mapping[Storage, tuple[int, int]],
        table_place: int,
        first_function: int,
        fixed: Mapping[str, int],
        threads: int,
    ) -> StepTable:
        """The records of all steps, the work of each, and their arguments.

        `bases` gives each storage a place among the addresses and an offset from it. `fixed` sizes are filled in.
        """
        bind = functools.cache(partial(dims.substitute, sizes=fixed)) if fixed else lambda dim: dim
        chunks = functools.cache(partial(chunk_count, threads=threads, algebra=dims))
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

    def _linked_arguments(self, weights: Sequence[object]) -> tuple[Any, ...]:
        stored: list[Storage] = [*self._weights, *self._activations]
        table_place = len(self._ends)
        bases = {each: (place, 0) for place, each in enumerate(self._ends)}
        bases |= {each: (place, 0) for place, each in enumerate(stored, table_place + 1)}
        # The chunks are worked out for the session's own threads when sizes are bound.
        table = self._table(bases, table_place, table_place + 1 + len(stored), {}, threads=1)
        fill = {table.source("fill"): table.source} if table.stores.size else {}
        faults = {
            step: (call.kernel, next(iter(call.origins), None))
            for step, call in enumerate(self._calls)
            if call is not None and call.kernel.can_fault
        }
        return (
            self._options,
            self._link(self._writers | fill),
            Table(table.template, table.stores, table.leaves, len(self._calls)),
            weights,
            self.buffers,
            self._scratches,
            len(self._ends),
            self._updates_inputs,
            Deferred(self.steps),
            Deferred(faults),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return LinkedProgram, self._linked_arguments(self._weights)

    def finish(self) -> None:
        self._placed = _place_weights(self._weights)
        for weight in self._weights:
            weight.release()
        self._linked = LinkedProgram(*self._linked_arguments(list(self._placed.values())))
        self._writers = {}

    def place(self, memory: Mapping[Buffer, Array], scratch: Array) -> Binder:
        return partial(self._bind, self._linked.addresses(memory), memory, scratch)

    def _bind(
        self, addresses: Array, memory: Mapping[Buffer, Array], scratch: Array, sizes: Sizes, watch: Watch | None
    ) -> Executable:
        if watch is None or watch.on_tensor is None:
            return self._linked.bind(addresses, memory, scratch, sizes, watch)
        arrays = self._placed | {each: memory[buffer] for each, buffer in self._activations.items()}

        def show(steps: int, ends: Sequence[Array]) -> None:
            held = {**arrays, **dict(zip(self._ends, ends))}
            for each in self._debug_taps:
                if watch.on_tensor and each.steps == steps:
                    watch.on_tensor(each.labels, each.view.within(held[each.view.storage], sizes))

        return self._linked.runs(addresses, memory, scratch, sizes).stepwise(show)

    def image(self, fixed: Mapping[str, int], offsets: Mapping[Buffer, int]) -> Image:
        """In place of `finish` and `place`. `offsets` are in the arena."""
        bases = {each: (place, 0) for place, each in enumerate(self._ends, len(Base))}
        bases |= {each: (Base.ARENA, offsets[buffer]) for each, buffer in self._activations.items()}
        weights = bytearray()
        for weight, block in _place_weights(self._weights).items():
            bases[weight] = (Base.WEIGHTS, len(weights))
            weights += block.tobytes().ljust(aligned(block.nbytes), b"\0")
        table = self._table(bases, Base.TABLE, len(Base) + len(self._ends), fixed, self._options.threads)
        can_fault = [call is not None and call.kernel.can_fault for call in self._calls]
        return Image(self._writers, table, can_fault, bytes(weights), len(self._ends))
