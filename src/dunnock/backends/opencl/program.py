"""A lowered graph on its device. A run is one upload, launches whose arguments are set already, and one download."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from dunnock.backends.devices import End
from dunnock.backends.lowering.views import Measured, Storage, View, Weight
from dunnock.backends.opencl import tuner
from dunnock.backends.opencl.building import Built
from dunnock.backends.opencl.device import driver_failures
from dunnock.backends.opencl.kept import Kept
from dunnock.backends.opencl.launches import Feeder, Launch, parts_of
from dunnock.backends.opencl.memory import FAULT_BYTES, Banks, Memory, Offsets, lay_out
from dunnock.backends.opencl.source import Source
from dunnock.backends.opencl.steps import Step, Steps
from dunnock.backends.protocol import Binder, Buffer, Executable, Stop, aligned
from dunnock.backends.watching import Watch
from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.errors import error, located
from dunnock.ir.types import Array, TensorType
from dunnock.ops.primitives.indexing import index_error

_MOST_INDEX = 2**31 - 2**16
"""Kernels count in 32 bits, which GPUs are much faster at."""


@dataclass(frozen=True)
class Port:
    storage: Storage
    type: TensorType
    end: End


class OpenclProgram:
    buffers: Sequence[Buffer] = ()
    scratch_sizes: Sequence[Dim] = ()

    def __init__(self, steps: Steps, inputs: list[Port], outputs: list[Port], memory: Memory, stop: Stop) -> None:
        self._numbers = [number for number, step in enumerate(steps.steps) if step.elements != 0]
        self._steps = [steps.steps[number] for number in self._numbers]
        self.steps, self._debug_taps = steps.infos, steps.debug_taps
        self._memory, self._stop = memory, stop
        self._inputs, self._outputs = (
            {number: port for number, port in enumerate(ports) if port.end.kept_as is None}
            for ports in (inputs, outputs)
        )
        self._kept = Kept(
            memory,
            {n: (port.storage, Sizes({})(port.type.nbytes)) for n, port in enumerate(inputs) if n not in self._inputs},
            {port.end.kept_as: (n, port.storage) for n, port in enumerate(outputs) if port.end.kept_as is not None},
        )
        views = (view for step in self._steps for view in step.sources(step.choices[0]).slots.views)
        self._storage = list(dict.fromkeys(view.storage for view in views))
        self._weight_offsets: dict[Weight, int] = {}
        self._fixed_places: dict[Storage, tuple[Any, int]] = {}
        self.weight_bytes, self._must_tune = 0, tuner.is_wanted()
        for weight in (each for each in self._storage if isinstance(each, Weight)):
            self._weight_offsets[weight] = self.weight_bytes
            self.weight_bytes += aligned(weight.size)

    def finish(self) -> None:
        spans = {each: (at, at + aligned(each.size)) for each, at in self._weight_offsets.items()}
        banks = Banks(spans.values(), self._memory.device.most_block_bytes)
        with driver_failures("to upload the weights"):
            buffers = list(map(self._memory.weights, banks.sizes))
            for weight, start in self._weight_offsets.items():
                bank, offset = banks.place(start)
                self._fixed_places[weight] = buffers[bank], offset
                if weight.size:
                    cl.enqueue_copy(self._memory.queue, buffers[bank], weight.contents(), dst_offset=offset)
                weight.release()
            self._kept.allocate()
        self._fixed_places |= self._kept.places
        self._build()

    def recall(self) -> None:
        with driver_failures("to fetch the state"):
            self._kept.recall()

    def _build(self) -> None:
        device = self._memory.device
        queues = [[tuner.recorded(device, step) or step.choices[0], *step.choices] for step in self._steps]
        while True:
            self._sources = [step.sources(queue[0]) for step, queue in zip(self._steps, queues)]
            self._built = Built(device, self._sources)
            if not (unfit := [queue for queue, source in zip(queues, self._sources) if not self._built.fits(source)]):
                return
            for queue in unfit:
                queue[:] = [choice for choice in queue if choice.size < queue[0].size]

    def _offsets(self, sizes: Sizes) -> Offsets:
        inputs, outputs = list(self._inputs.values()), list(self._outputs.values())
        uploaded, downloaded, resident = (
            [(port.storage, port.type.nbytes) for port in ports if port.end.is_copied == is_copied]
            for ports, is_copied in ((inputs, True), (outputs, True), (inputs + outputs, False))
        )
        return lay_out(uploaded, downloaded, resident, self._storage, sizes, self._memory.device.most_block_bytes)

    def device_bytes(self, sizes: Sizes) -> int:
        return sum(self._offsets(sizes).banks.sizes) + self._kept.size

    def _launch(
        self, built: Built, source: Source, number: int, sizes: Sizes, offsets: Offsets, work: int = 0
    ) -> Launch:
        views, items = source.slots.views, sizes(source.groups) * source.group
        reaches = (sum(abs((n - 1) * by) for n, by in zip(*map(sizes.shape, (v.shape, v.strides)))) for v in views)
        if max(items, source.largest, *reaches, *map(abs, sizes.shape(source.extents))) > _MOST_INDEX:
            raise error("a tensor has more than 2^31 elements, which 'opencl' cannot count", "run it on 'cpu'")
        arena, (bank, offset) = self._memory.arena, offsets.banks.place(offsets.fault)
        arguments, banks = [arena[bank], np.uint64(offset), *map(np.int32, (number, 0, 0))], [(0, bank)]
        for view in views:
            if view.storage in self._fixed_places:
                buffer, offset = self._fixed_places[view.storage]
            else:
                bank, offset = offsets.banks.place(offsets.of[view.storage])
                buffer = arena[bank]
                banks.append((len(arguments), bank))
            arguments += [buffer, np.int64(offset + sizes(view.offset) * view.dtype.itemsize)]
        kernel = built.kernel(source)
        for place, argument in enumerate([*arguments, *map(np.int32, sizes.shape(source.extents))]):
            kernel.set_arg(place, argument)
        parts = parts_of(
            sizes(source.groups), source.group, sizes(source.turns), work, self._memory.device.limits.units
        )
        return Launch(kernel, (source.group,), parts, banks)

    def _feeder(self) -> Feeder:
        return Feeder(self._memory.queue, self._memory.device.limits.units, self._stop)

    def _tune(self, sizes: Sizes, offsets: Offsets) -> None:
        queue = self._memory.queue

        def launcher(built: Built, step: Step, source: Source) -> Callable[[], None]:
            launch = self._launch(built, source, 0, sizes, offsets, sizes(step.work))

            def run() -> None:
                self._feeder().enqueue(launch)
                queue.finish()

            return run

        for buffer in self._memory.arena:
            cl.enqueue_fill_buffer(queue, buffer, np.uint8(0), 0, buffer.size)
        tuner.tune(self._memory.device, [step for step in self._steps if sizes(step.elements)], launcher)
        self._must_tune = False
        self._build()

    def place(self, memory: Mapping[Buffer, Array], scratch: Array) -> Binder:
        return self._bind

    def _bind(self, sizes: Sizes, watch: Watch | None) -> Executable:
        offsets = self._offsets(sizes)
        with driver_failures("to prepare a run"):
            self._memory.reserve(offsets.banks.sizes)
            if self._must_tune:
                self._tune(sizes, offsets)
            launches = {
                self._numbers[number]: self._launch(self._built, source, number, sizes, offsets, sizes(step.work))
                for number, (step, source) in enumerate(zip(self._steps, self._sources))
                if sizes(step.elements)
            }
        return _Bound(self, sizes, offsets, launches, watch)


class _Bound:
    def __init__(
        self, program: OpenclProgram, sizes: Sizes, offsets: Offsets, launches: dict[int, Launch], watch: Watch | None
    ) -> None:
        self._watch = watch
        self._program, self._sizes, self._offsets, self._launches = program, sizes, offsets, launches
        self._arena, self._staging = program._memory.arena, np.zeros(offsets.downloaded_end, np.uint8)
        self._fault = self._staging[offsets.fault : offsets.fault + FAULT_BYTES].view(np.int64)
        self._staged = {
            port.storage: self._staged_as(port.storage, port.type)
            for port in (*program._inputs.values(), *program._outputs.values())
            if port.end.is_copied
        }
        for each in (each for each in program._storage if isinstance(each, Measured)):
            self._staged_as(each, TensorType(each.op.dtype, each.op.shape))[...] = sizes.bind(each.op).evaluate()

    def _staged_as(self, storage: Storage, type: TensorType) -> Array:
        block = self._staging[self._offsets.of[storage] :][: self._sizes(type.nbytes)]
        return block.view(type.dtype).reshape(self._sizes.shape(type.shape))

    def __call__(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        program, staged = self._program, self._staged
        for number, port in program._inputs.items():
            if port.end.is_copied:
                staged[port.storage][...] = inputs[number]
        self._fault[:] = 0
        with driver_failures("in a run"):
            try:
                program._kept.send(inputs)
                self._run()
            finally:
                program._memory.queue.finish()
        if self._fault[0]:
            step = program._steps[self._fault[0] - 1]
            assert step.index_extent is not None
            raise located(
                index_error(int(self._fault[1]), self._sizes(step.index_extent)), next(iter(step.origins), None)
            )
        with driver_failures("in a run"):
            program._kept.commit(outputs)
        for number, port in program._outputs.items():
            if port.end.is_copied:
                outputs[number][...] = staged[port.storage]

    def _run(self) -> None:
        program, offsets, feeder = self._program, self._offsets, self._program._feeder()
        queue, arena = program._memory.queue, program._memory.arena
        if arena is not self._arena:  # It has grown since.
            for launch in self._launches.values():
                for place, bank in launch.banks:
                    launch.kernel.set_arg(place, arena[bank])
            self._arena = arena
        # The events must be kept: pyopencl waits for a copy when its own is dropped.
        uploads = [
            cl.enqueue_copy(queue, arena[bank], self._staging[piece], dst_offset=offset, is_blocking=False)
            for (bank, offset), piece in offsets.banks.pieces(0, offsets.fault + FAULT_BYTES)
        ]
        for port in program._inputs.values():
            self._use_device_buffer(port, is_filled=port.end.is_copied)
        for launch in self._launches.values() if self._watch is None else self._watched(self._watch):
            feeder.enqueue(launch)
        for port in program._outputs.values():
            self._use_device_buffer(port, is_filled=True)
        for (bank, offset), piece in offsets.banks.pieces(offsets.fault, offsets.downloaded_end):
            cl.enqueue_copy(queue, self._staging[piece], arena[bank], src_offset=offset)
        cl.wait_for_events([*uploads, *feeder.events])  # It fails if any of them did.

    def _located(self, storage: Storage) -> tuple[Any, int]:
        bank, offset = self._offsets.banks.place(self._offsets.of[storage])
        return self._arena[bank], offset

    def _watched(self, watch: Watch) -> Iterator[Launch]:
        """Waits for each launch, so its time includes a round trip to the device."""
        queue, seconds = self._program._memory.queue, []
        queue.finish()
        for number in range(len(self._program.steps)):
            start = time.perf_counter()
            if number in self._launches:
                yield self._launches[number]
                queue.finish()
            seconds.append(time.perf_counter() - start)
            for each in self._program._debug_taps:
                if watch.on_tensor and each.steps == number + 1 and each.view.storage in self._offsets.of:
                    watch.on_tensor(each.labels, self._read(each.view))
        if watch.on_times:
            watch.on_times(seconds)

    def _read(self, view: View) -> Array:
        axes = zip(self._sizes.shape(view.shape), self._sizes.shape(view.strides))
        block = np.empty(self._sizes(view.offset) + sum(max((n - 1) * by, 0) for n, by in axes) + 1, view.dtype)
        if self._sizes(view.type.size):
            buffer, offset = self._located(view.storage)
            cl.enqueue_copy(self._program._memory.queue, block, buffer, src_offset=offset)
        return view.within(block, self._sizes)

    def _use_device_buffer(self, port: Port, *, is_filled: bool) -> None:
        memory, device_buffer = self._program._memory, port.end.device_buffer
        if device_buffer is None or not (size := self._sizes(port.type.nbytes)):
            return
        buffer, offset = self._located(port.storage)
        if not is_filled:
            cl.enqueue_copy(memory.queue, buffer, device_buffer.held, byte_count=size, dst_offset=offset)
            return
        if device_buffer.held is None or device_buffer.held.size < size:
            device_buffer.held = memory.tensor(size)
        cl.enqueue_copy(memory.queue, device_buffer.held, buffer, byte_count=size, src_offset=offset)
