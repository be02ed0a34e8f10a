"""Worker threads. A pool serves one run at a time, and all sessions with its number of threads share it."""

from __future__ import annotations

import ctypes
import functools
import os
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from dunnock.backends import pages
from dunnock.backends.cpu.native.code import Code, Library
from dunnock.backends.cpu.native.entry import Entry
from dunnock.backends.cpu.native.words import Frame, Shared, Slot
from dunnock.ir.types import Array

_POINTER = ctypes.c_void_p
_IDLE_POOLS: defaultdict[tuple[Executor, int], list[int]] = defaultdict(list)


def _keep_forever(subject: object) -> None:
    """Workers outlive the interpreter, which would otherwise free their code and memory under them as it exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(subject))


class Executor:
    def __init__(self, code: Code) -> None:
        library = Library(code)
        self._worker, function = library.addresses
        self._entry = Entry(function)
        _keep_forever((library, self._entry))

    def bound(self, frame: Array, threads: int) -> Callable[[tuple[Array, ...]], int]:
        """Runs the steps that `frame` names, without the GIL, on a tuple of inputs and outputs.

        It gives the step that faulted, or -1.
        """
        native = self._entry.bound(frame)
        if threads == 1:
            return native
        idle, words, place = _IDLE_POOLS[self, threads], frame.data, int(Frame.POOL)

        def walk(arrays: tuple[Array, ...]) -> int:
            try:
                pool = idle.pop()
            except IndexError:
                pool = self._start_pool(threads)
            try:
                words[place] = pool
                return native(arrays)
            finally:
                idle.append(pool)

        return walk

    def _start_pool(self, threads: int) -> int:
        libc = ctypes.CDLL(None)
        words = pages.allocate(8 * (Shared.SLOTS + Slot.SIZE * threads)).view(np.int64)
        _keep_forever(words)
        words[Shared.THREADS] = threads
        libc.pthread_mutex_init(_POINTER(words[Shared.MUTEX :].ctypes.data), None)
        libc.pthread_cond_init(_POINTER(words[Shared.CONDITION :].ctypes.data), None)
        for thread, slot in enumerate(words[Shared.SLOTS :].reshape(threads, Slot.SIZE)[1:], start=1):
            slot[Slot.POOL], slot[Slot.THREAD] = words.ctypes.data, thread
            # If the system refuses a thread, the others take its share.
            libc.pthread_create(ctypes.byref(_POINTER()), None, _POINTER(self._worker), _POINTER(slot.ctypes.data))
        return words.ctypes.data


executor_of = functools.cache(Executor)
"""One serves all the programs for a CPU."""


def _forget_pools() -> None:
    """A forked child has none of the workers, and their lock may be held."""
    for idle in _IDLE_POOLS.values():
        idle.clear()


os.register_at_fork(after_in_child=_forget_pools)
