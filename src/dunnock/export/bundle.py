"""One object file: kernels, weights, and for each plan the functions that its header declares."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterator

from dunnock.backends.cpu.codegen.builder import PARAMETERS
from dunnock.backends.cpu.image import Base
from dunnock.backends.cpu.jit.compiler import compile_together
from dunnock.backends.cpu.native import executor
from dunnock.backends.cpu.native.executor import Frame, Record, Shared, Slot
from dunnock.backends.cpu.target import Target
from dunnock.backends.protocol import ALIGNMENT
from dunnock.export.plan import Standalone

FUNCTIONS = ("start", "reset", "run", "stop")
_THREAD_DECLARATIONS = """
declare i64 @walk(ptr, ptr)
declare ptr @walk.worker(ptr)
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


class _Function:
    def __init__(self, head: str) -> None:
        self._lines, self._numbers = [f"define {head} nounwind {{"], itertools.count()

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, instruction: str) -> str:
        self.do(f"{(name := f'%v{next(self._numbers)}')} = {instruction}")
        return name

    def at(self, base: str, offset: int) -> str:
        return self.emit(f"getelementptr i8, ptr {base}, i64 {offset}")

    def store(self, value: str, base: str, word: int) -> None:
        self.do(f"store {value}, ptr {self.at(base, 8 * word)}")

    def copy(self, destination: str, source: str, size: int) -> None:
        self.do(f"call void @llvm.memcpy.p0.p0.i64(ptr {destination}, ptr {source}, i64 {size}, i1 false)")

    def when(self, condition: str) -> Iterator[None]:
        body, after = f"b{next(self._numbers)}", f"b{next(self._numbers)}"
        self.do(f"br i1 {self.emit(condition)}, label %{body}, label %{after}\n{body}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    def ending(self, instruction: str) -> str:
        return "\n".join([*self._lines, instruction, "}"])


class Bundle:
    """Plans share their kernels and their data."""

    def __init__(self, target: Target) -> None:
        self._target, self._has_threads = target, False
        self._kernels: dict[str, tuple[str, Callable[[str], str]]] = {}
        self._data: dict[bytes, bytes] = {}
        self._functions: list[str] = []
        self._public: list[str] = []

    def _constant(self, contents: bytes) -> str:
        """As text, LLVM would take minutes over large weights. It is given a marked blank, which `compile` fills.

        Being "externally initialised", the blank is never folded into code.
        """
        mark = hashlib.sha256(b"blank" + contents).digest()
        self._data[mark] = contents
        return f"@data.{mark.hex()}"

    def add(self, name: str, plan: Standalone) -> None:
        self._has_threads |= plan.threads > 1
        self._public += [f"{name}_{function}" for function in FUNCTIONS]
        self._functions += [self._start(name, plan), self._reset(name, plan), self._run(name, plan), _stop(name, plan)]

    def _reset(self, name: str, plan: Standalone) -> str:
        f = _Function(f"void @{name}_reset(ptr %arena)")
        for state in plan.states:
            f.copy(f.at("%arena", state.old), self._constant(state.first), len(state.first))
        return f.ending("ret void")

    def _start(self, name: str, plan: Standalone) -> str:
        f = _Function(f"void @{name}_start(ptr %arena)")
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
                status = f.emit(f"call i32 @pthread_create(ptr {handle}, ptr null, ptr @walk.worker, ptr {slot})")
                for _ in f.when(f"icmp eq i32 {status}, 0"):  # The others take the share of one that is refused.
                    f.store("i64 1", slot, Slot.IS_STARTED)
        return f.ending("ret void")

    def _run(self, name: str, plan: Standalone) -> str:
        image, own = plan.image, [f"%end{place}" for place in range(plan.input_count + plan.output_count)]
        f = _Function(f"i32 @{name}_run({', '.join(f'ptr {each}' for each in ('%arena', *own))})")
        kernels = [
            f"@{self._kernels.setdefault(description, (f'kernel.{len(self._kernels)}', write))[0]}"
            for description, write in image.kernels.items()
        ]
        old, new = ([f.at("%arena", getattr(state, side)) for state in plan.states] for side in ("old", "new"))
        ends = [*own[: plan.input_count], *old, *own[plan.input_count :], *new]
        pointers = ["%arena", self._constant(image.weights), *(ends[place] for place in plan.ends), *kernels]
        stored = pointers if plan.threads > 1 else pointers[: len(Base) + image.end_count]
        addresses, frame = f.emit(f"alloca [{len(stored)} x ptr]"), f.emit(f"alloca [{len(Frame) + 1} x i64]")
        for place, pointer in enumerate(stored):
            f.store(f"ptr {pointer}", addresses, place)
        f.do(f"store [{len(Frame) + 1} x i64] zeroinitializer, ptr {frame}")
        table, scratch = self._constant(image.table.tobytes()), f.at("%arena", plan.scratch)
        fault, spare = f.at(frame, 8 * Frame.FAULT), f.at(frame, 8 * len(Frame))

        def leave_if(condition: str) -> None:
            for _ in f.when(condition):
                f.do("ret i32 1")

        if plan.threads > 1:
            words = {Frame.STEPS: table, Frame.ADDRESSES: addresses, Frame.SCRATCH: scratch, Frame.STOP: spare}
            for word, pointer in words.items():
                f.store(f"ptr {pointer}", frame, word)
            f.store(f"i64 {len(image.can_fault)}", frame, Frame.STEP_COUNT)
            f.store(f"i64 {plan.scratch_stride}", frame, Frame.SCRATCH_STRIDE)
            step = f.emit(f"call i64 @walk(ptr {f.at('%arena', plan.pool)}, ptr {frame})")
            leave_if(f"icmp sge i64 {step}, 0")
        # With one thread the steps are plain calls, which need nothing of an operating system.
        for number, can_fault in enumerate(image.can_fault if plan.threads == 1 else ()):
            record = image.table[number * len(Record) :]
            if record[Record.TASKS]:
                f.store("i64 -1", spare, 0)
                arguments = f.at(table, 8 * (number * len(Record) + record[Record.ARGUMENTS]))
                tasks, rest = f"i64 0, i64 {record[Record.TASKS]}", f"ptr {scratch}, ptr {spare}, ptr {fault}"
                f.do(f"call void {pointers[record[Record.KERNEL]]}(ptr {arguments}, ptr {addresses}, {tasks}, {rest})")
                if can_fault:
                    leave_if(f"icmp ne i64 {f.emit(f'load i64, ptr {fault}')}, 0")
        for state, destination, source in zip(plan.states, old, new):
            f.copy(destination, source, len(state.first))
        return f.ending("ret i32 0")

    def _glue(self) -> Iterator[str]:
        yield "declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"
        yield "declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)"
        yield _THREAD_DECLARATIONS if self._has_threads else ""
        yield from (f"declare void @{name}({PARAMETERS})" for name, _ in self._kernels.values())
        for mark, contents in self._data.items():
            head, rest = f"[{len(mark)} x i8]", f"[{max(len(contents) - len(mark), 0)} x i8]"
            value = f'<{{{head} c"\\{mark.hex(chr(92))}", {rest} zeroinitializer}}>'
            type = f"<{{{head}, {rest}}}>"
            yield f"@data.{mark.hex()} = externally_initialized constant {type} {value}, align {ALIGNMENT}"
        yield from self._functions

    def compile(self) -> bytearray:
        sources = itertools.chain(
            ["\n".join(self._glue())],
            (write(name) for name, write in self._kernels.values()),
            [executor.source("walk", self._target)] if self._has_threads else [],
        )
        code = bytearray(compile_together(sources, self._public, self._target))
        for start, contents in [(code.index(mark), contents) for mark, contents in self._data.items()]:
            code[start : start + len(contents)] = contents
        return code


def _slots(f: _Function, plan: Standalone) -> Iterator[tuple[int, str]]:
    """Of the workers."""
    for thread in range(1, plan.threads):
        yield thread, f.at("%arena", plan.pool + 8 * (Shared.SLOTS + Slot.SIZE * thread))


def _stop(name: str, plan: Standalone) -> str:
    f = _Function(f"void @{name}_stop(ptr %arena)")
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
