"""One object file: kernels, weights, and for each plan the functions that its header declares."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from dunnock.backends.cpu.codegen.builder import PARAMETERS
from dunnock.backends.cpu.codegen.plain import Function
from dunnock.backends.cpu.jit.compiler import compile_together
from dunnock.backends.cpu.native import executor
from dunnock.backends.cpu.native.words import Shared, Slot
from dunnock.backends.cpu.step_table import FILL_PARAMETERS
from dunnock.backends.cpu.target import Target
from dunnock.backends.protocol import ALIGNMENT
from dunnock.export.plan import Standalone, State
from dunnock.export.run_function import RunFunction

_THREAD_DECLARATIONS = """
declare i64 @execute(ptr, ptr)
declare ptr @execute.worker(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_mutex_destroy(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @pthread_cond_destroy(ptr)
"""


class Bundle:
    """Plans share their kernels and their data."""

    def __init__(self, target: Target) -> None:
        self._target, self._has_threads = target, False
        self._kernels: dict[str, tuple[str, Callable[[str], str], str]] = {}
        self._data: dict[bytes, bytes] = {}
        self._functions: list[str] = []
        self._public: list[str] = []

    def constant(self, contents: bytes) -> str:
        """As text, LLVM would take minutes over large weights. It is given a marked blank, which `compile` fills.

        Being "externally initialised", the blank is never folded into code.
        """
        mark = hashlib.sha256(b"blank" + contents).digest()
        self._data[mark] = contents
        return f"@data.{mark.hex()}"

    def function(self, description: str, write: Callable[[str], str], *, is_kernel: bool) -> str:
        entry = (f"kernel.{len(self._kernels)}", write, PARAMETERS if is_kernel else FILL_PARAMETERS)
        return f"@{self._kernels.setdefault(description, entry)[0]}"

    def add(self, name: str, plan: Standalone) -> None:
        self.add_lifetime(name, plan, plan.states)
        self.define(f"{name}_run", RunFunction(f"{name}_run", plan, self).source())

    def define(self, name: str, source: str, *, is_public: bool = True) -> None:
        self._public += [name] * is_public
        self._functions.append(source)

    def add_lifetime(self, name: str, plan: Standalone, states: Sequence[State]) -> None:
        self._has_threads |= plan.threads > 1
        self.define(f"{name}_start", self._start(name, plan))
        self.define(f"{name}_reset", self._reset(name, states))
        self.define(f"{name}_stop", _stop(name, plan))

    def _reset(self, name: str, states: Sequence[State]) -> str:
        f = Function(f"void @{name}_reset(ptr %arena)")
        for state in states:
            place, size = f.at("%arena", state.old), len(state.first)
            if state.first.count(0) == size:
                f.do(f"call void @llvm.memset.p0.i64(ptr {place}, i8 0, i64 {size}, i1 false)")
            else:
                f.copy(place, self.constant(state.first), size)
        return f.ending("ret void")

    def _start(self, name: str, plan: Standalone) -> str:
        f = Function(f"void @{name}_start(ptr %arena)")
        f.do(f"call void @{name}_reset(ptr %arena)")
        if plan.threads > 1:
            pool = f.at("%arena", plan.pool)
            f.do(f"call void @llvm.memset.p0.i64(ptr {pool}, i8 0, i64 {plan.arena_bytes - plan.pool}, i1 false)")
            f.store(f"i64 {plan.threads}", pool, Shared.THREADS)
            f.emit(f"call i32 @pthread_mutex_init(ptr {f.at(pool, 8 * Shared.MUTEX)}, ptr null)")
            f.emit(f"call i32 @pthread_cond_init(ptr {f.at(pool, 8 * Shared.CONDITION)}, ptr null)")
            for thread, slot in _slots(f, plan):
                f.store(f"ptr {pool}", slot, Slot.POOL)
                f.store(f"i64 {thread}", slot, Slot.THREAD)
                handle = f.at(slot, 8 * Slot.HANDLE)
                status = f.emit(f"call i32 @pthread_create(ptr {handle}, ptr null, ptr @execute.worker, ptr {slot})")
                for _ in f.when(f"icmp eq i32 {status}, 0"):  # The others take the share of one that is refused.
                    f.store("i64 1", slot, Slot.IS_STARTED)
        return f.ending("ret void")

    def _glue(self) -> Iterator[str]:
        yield "declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"
        yield "declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)"
        yield _THREAD_DECLARATIONS if self._has_threads else ""
        yield from (f"declare void @{name}({parameters})" for name, _, parameters in self._kernels.values())
        for mark, contents in self._data.items():
            head, rest = f"[{len(mark)} x i8]", f"[{max(len(contents) - len(mark), 0)} x i8]"
            value = f'<{{{head} c"\\{mark.hex(chr(92))}", {rest} zeroinitializer}}>'
            type = f"<{{{head}, {rest}}}>"
            yield f"@data.{mark.hex()} = externally_initialized constant {type} {value}, align {ALIGNMENT}"
        yield from self._functions

    def compile(self) -> bytearray:
        sources = itertools.chain(
            ["\n".join(self._glue())],
            (write(name) for name, write, _ in self._kernels.values()),
            [executor.source("execute", self._target)] if self._has_threads else [],
        )
        code = bytearray(compile_together(sources, self._public, self._target))
        for start, contents in [(code.index(mark), contents) for mark, contents in self._data.items()]:
            code[start : start + len(contents)] = contents
        return code


def _slots(f: Function, plan: Standalone) -> Iterator[tuple[int, str]]:
    """Of the workers."""
    for thread in range(1, plan.threads):
        yield thread, f.at("%arena", plan.pool + 8 * (Shared.SLOTS + Slot.SIZE * thread))


def _stop(name: str, plan: Standalone) -> str:
    f = Function(f"void @{name}_stop(ptr %arena)")
    if plan.threads > 1:
        mutex, condition = (f.at("%arena", plan.pool + 8 * word) for word in (Shared.MUTEX, Shared.CONDITION))
        f.emit(f"call i32 @pthread_mutex_lock(ptr {mutex})")
        f.store("i64 1", f.at("%arena", plan.pool), Shared.MUST_QUIT)
        f.emit(f"call i32 @pthread_mutex_unlock(ptr {mutex})")
        f.emit(f"call i32 @pthread_cond_broadcast(ptr {condition})")
        for _, slot in _slots(f, plan):
            is_started, handle = (f.emit(f"load i64, ptr {f.at(slot, 8 * w)}") for w in (Slot.IS_STARTED, Slot.HANDLE))
            for _unused in f.when(f"icmp ne i64 {is_started}, 0"):
                f.emit(f"call i32 @pthread_join(i64 {handle}, ptr null)")
        f.emit(f"call i32 @pthread_cond_destroy(ptr {condition})")
        f.emit(f"call i32 @pthread_mutex_destroy(ptr {mutex})")
    return f.ending("ret void")
