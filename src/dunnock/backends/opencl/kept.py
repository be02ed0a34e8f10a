"""State, caches and a trainer's weights, which stay on the device from run to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyopencl as cl

from dunnock.backends.lowering.views import Storage
from dunnock.backends.opencl.memory import Banks, Memory
from dunnock.backends.protocol import aligned
from dunnock.ir.types import Array


class _Block:
    """Tensors side by side, by the numbers of their inputs."""

    def __init__(self, sizes: Mapping[int, int], limit: int) -> None:
        spans, end = {}, 0
        for number, size in sizes.items():
            spans[number] = end, (end := end + aligned(size))
        self.banks = Banks(spans.values(), limit)
        self.places = {number: self.banks.place(start) for number, (start, _) in spans.items()}

    def allocate(self, memory: Memory) -> list[Any]:
        return [memory.lasting(size) for size in self.banks.sizes if self.places]


class Kept:
    """A run reads one copy and writes another, which replaces the first only if the run succeeds.

    `inputs` have a storage and a size for each number. `outputs` have the output's own number and its storage.
    """

    def __init__(
        self, memory: Memory, inputs: Mapping[int, tuple[Storage, int]], outputs: Mapping[int, tuple[int, Storage]]
    ) -> None:
        self._memory, self._inputs, self._outputs = memory, inputs, outputs
        self._changing, self._constant = (
            _Block(
                {n: size for n, (_, size) in inputs.items() if (n in outputs) == changes},
                memory.device.most_block_bytes,
            )
            for changes in (True, False)
        )
        self.size = 2 * sum(self._changing.banks.sizes) + sum(self._constant.banks.sizes)
        self.places: dict[Storage, tuple[Any, int]] = {}
        self._unsent = set(inputs)
        self._outdated: dict[int, Array] = {}
        """The host's arrays for what the device has changed."""

    def allocate(self) -> None:
        self._current, self._following = (self._changing.allocate(self._memory) for _ in range(2))
        for block, buffers in (
            (self._changing, self._current),
            (self._constant, self._constant.allocate(self._memory)),
        ):
            self.places |= {self._inputs[n][0]: (buffers[bank], offset) for n, (bank, offset) in block.places.items()}
        for number, (bank, offset) in self._changing.places.items():
            self.places[self._outputs[number][1]] = self._following[bank], offset

    def send(self, inputs: Sequence[Array]) -> None:
        for number in self._unsent:
            if inputs[number].size:
                buffer, offset = self.places[self._inputs[number][0]]
                cl.enqueue_copy(self._memory.queue, buffer, _bytes_of(inputs[number]), dst_offset=offset)
        self._unsent = set()

    def commit(self, outputs: Sequence[Array]) -> None:
        self._outdated = {number: outputs[place] for number, (place, _) in self._outputs.items()}
        for current, following in zip(self._current, self._following):
            cl.enqueue_copy(self._memory.queue, current, following)

    def recall(self) -> None:
        for number, array in self._outdated.items():
            if array.size:
                buffer, offset = self.places[self._inputs[number][0]]
                cl.enqueue_copy(self._memory.queue, _bytes_of(array), buffer, src_offset=offset)
        self._outdated = {}
        self._unsent |= self._outputs.keys()


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view("u1")
