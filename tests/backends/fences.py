"""A back end wrapper that gives every buffer memory of its own, with guard bytes and forbidden pages round it."""

import ctypes
import functools
import mmap

import numpy as np

from dunnock.plugin.cases.harness import POISON

GUARD = 0xA5


class Fenced:
    """Bytes that end at a page which cannot be touched, or with `flush_front`, that start at one."""

    def __init__(self, size, flush_front):
        page = mmap.PAGESIZE
        room = (size // page + 2) * page
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
        for start in (0, page + room):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + start), page, 0) == 0
        open_part = whole[page : page + room]
        open_part[:] = GUARD
        split = size if flush_front else room - size
        front, back = open_part[:split], open_part[split:]
        self.bytes, self._guard = (front, back) if flush_front else (back, front)
        self.bytes[:] = POISON

    def like(self, array):
        return self.bytes.view(array.dtype).reshape(array.shape)

    def is_intact(self):
        return bool((self._guard == GUARD).all())


class FencedBackend:
    def __init__(self, backend):
        self._backend = backend
        self.name, self.refusal = backend.name, backend.refusal

    def compile(self, graph):
        return _FencedProgram(self._backend.compile(graph))


class _FencedProgram:
    def __init__(self, program):
        self._program = program

    def __getattr__(self, name):
        return getattr(self._program, name)

    def place(self, memory, scratch):
        def run(sizes, inputs, outputs):
            # First as planned, where buffers share memory; then fenced, against each edge in turn.
            self._program.place(memory, scratch)(sizes, None)(inputs, outputs)
            for flush_front in (False, True):
                for planned, fenced in zip(outputs, self.run_fenced(sizes, inputs, outputs, flush_front)):
                    assert planned.tobytes() == fenced.tobytes(), "the result depends on where the buffers lie"

        return lambda sizes, watch: functools.partial(run, sizes)

    def run_fenced(self, sizes, inputs, outputs, flush_front):
        fences = []

        def fence(size):
            fences.append(Fenced(size, flush_front))
            return fences[-1]

        own_inputs, own_outputs = ([fence(array.nbytes).like(array) for array in end] for end in (inputs, outputs))
        for own, given in zip(own_inputs, inputs):
            own[...] = given
        memory = {buffer: fence(sizes(buffer.size)).bytes for buffer in self._program.buffers}
        scratch = fence(max(map(sizes, self._program.scratch_sizes), default=0)).bytes
        self._program.place(memory, scratch)(sizes, None)(own_inputs, own_outputs)
        assert all(each.is_intact() for each in fences), "a kernel wrote outside its buffer"
        assert all(own.tobytes() == given.tobytes() for own, given in zip(own_inputs, inputs)), "an input was changed"
        return own_outputs
