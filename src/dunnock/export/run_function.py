"""An export's `run` function: the instructions that a session interprets, as machine code."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from dunnock.backends.cpu.codegen.plain import Function, SizeEmitter
from dunnock.backends.cpu.image import Image
from dunnock.backends.cpu.native.runs import scratch_stride
from dunnock.backends.cpu.native.words import Frame, Record
from dunnock.export.plan import Standalone
from dunnock.ir import dims
from dunnock.ir.dims import Atom, Dim, Expr, Sizes
from dunnock.ir.errors import error, quoted
from dunnock.ir.types import INT64
from dunnock.runtime.instructions import Assign, Check, FindSize, Instruction, Jump, Stage

BAD_INDEX, BAD_SIZE, BAD_LOSS = 1, 2, 4
"""What a run gives when it fails."""
_MOST_TABULATED = 1 << 17


class Symbols(Protocol):
    """The object file round the function."""

    def constant(self, contents: bytes) -> str: ...

    def function(self, description: str, write: Callable[[str], str], *, is_kernel: bool) -> str: ...


class RunFunction:
    def __init__(self, name: str, export: Standalone, symbols: Symbols) -> None:
        self._export = export
        self._compiled = compiled = export.compiled
        self._symbols = symbols
        ends = {place: f"%end{place}" for place in (*export.input_places, *export.output_places)}
        parameters = ["%arena", *ends.values()]
        if export.ranges.open:
            parameters.insert(1, "%sizes")
        if export.reports_counts:
            parameters.append("%counts")
        self._f = f = Function(f"i32 @{name}({', '.join(f'ptr {each}' for each in parameters)})")
        self._pointers = ends | {
            place: f.at("%arena", export.plan.layout.offsets[buffer])
            for place, buffer in compiled.arena_buffers.items()
        }
        for number, state in enumerate(export.states):
            self._pointers[export.input_places.stop + number] = f.at("%arena", state.old)
            self._pointers[export.output_places.stop + number] = f.at("%arena", state.new)
        for place, home in enumerate(export.held, export.input_places.stop):
            self._pointers[place] = f.at("%arena", home) if isinstance(home, int) else symbols.constant(home)
        self._pointers |= {output: self._pointers[place] for output, place in compiled.updates.items()}
        self._sizes = {size: f.words(1) for size in export.ranges.varying}
        self._frame = f.words(len(Frame) + 1)
        self._tables: dict[Atom, np.ndarray] = {}

    def source(self) -> str:
        f, export = self._f, self._export
        for number, name in enumerate(export.ranges.open):
            self._set_size(name, f.load("%sizes", number))
        for number, instruction in enumerate(self._compiled.instructions):
            f.do(f"br label %i{number}\ni{number}:")
            self._emit(instruction)
            if number == 0:
                self._check_room(None)
        f.do(f"br label %i{len(self._compiled.instructions)}\ni{len(self._compiled.instructions)}:")
        for number, place in enumerate(export.output_places if export.reports_counts else ()):
            f.store(f"i64 {self._evaluate(self._compiled.types[place].size)}", "%counts", number)
        for state in export.states:
            f.copy(f.at("%arena", state.old), f.at("%arena", state.new), len(state.first))
        return f.ending("ret i32 0")

    def _emit(self, instruction: Instruction) -> None:
        f, types = self._f, self._compiled.types
        match instruction:
            case Check(requirements):
                self._require(requirements.conditions)
            case FindSize(name, place):
                width = f"i{8 * types[place].dtype.itemsize}"
                value = f.emit(f"load {width}, ptr {self._pointers[place]}")
                widen = "sext" if types[place].dtype.kind == "i" else "zext"
                self._set_size(name, value if width == "i64" else f.emit(f"{widen} {width} {value} to i64"))
                self._check_room(name)
            case Assign(source, destination):
                self._check_outputs([destination])
                f.copy(self._pointers[destination], self._pointers[source], self._evaluate(types[source].nbytes))
            case Jump(unless, target):
                flag = "0" if unless is None else f.emit(f"load i8, ptr {self._pointers[unless]}")
                for _ in f.when(f"icmp eq i8 {flag}, 0"):
                    f.do(f"br label %i{target}")
            case Stage():
                self._check_outputs(instruction.outputs)
                self._run_stage(instruction, self._export.images[instruction])

    def _fail_if(self, condition: str, status: int | str) -> None:
        for _ in self._f.when(condition):
            self._f.do(f"ret i32 {status}")

    def _set_size(self, name: str, value: str) -> None:
        self._fail_if(f"icmp ugt i64 {value}, {self._export.ranges.varying[name]}", BAD_SIZE)
        self._f.store(f"i64 {value}", self._sizes[name], 0)

    def _require(self, conditions: Iterable[Dim]) -> None:
        evaluate = SizeEmitter(self._f, self._leaf)
        for condition in dict.fromkeys(map(self._export.ranges.bind, conditions)):
            if condition != 1:
                self._fail_if(f"icmp eq i64 {evaluate(condition)}, 0", BAD_SIZE)

    def _check_room(self, found: str | None) -> None:
        """The plan is for the ends of each range. This holds it to whatever lies between them."""
        self._require(dims.at_least(self._export.plan.capacity[need], need) for need in self._compiled.needs[found])

    def _check_outputs(self, places: Iterable[int]) -> None:
        sizes = (self._compiled.types[place].size for place in places if place in self._export.output_places)
        self._require(dims.at_least(self._export.ranges.most(size), size) for size in sizes)

    def _evaluate(self, dim: Dim) -> str:
        return SizeEmitter(self._f, self._leaf)(self._export.ranges.bind(dim))

    def _leaf(self, atom: Atom) -> str:
        """A function that only Python knows, such as a resize's rounding, is looked up in a table of all its values."""
        f = self._f
        if isinstance(atom.head, str):
            return f.load(self._sizes[atom.head], 0)
        counts = {name: self._export.ranges.varying[name] + 1 for name in sorted(atom.names)}
        if atom not in self._tables:
            self._tables[atom] = _tabulated(atom, counts)
        table = self._tables[atom]
        if (table == table[0]).all():
            return str(table[0])
        index: Dim = 0
        for name, count in counts.items():
            index = index * count + dims.symbol(name)
        entry = f.at(self._symbols.constant(table.tobytes()), self._evaluate(8 * index))
        return f.emit(f"load i64, ptr {entry}")

    def _filled_table(self, image: Image) -> str:
        f, table = self._f, image.table
        template = self._symbols.constant(table.template.tobytes())
        if not table.stores.size:
            return template
        filled = f.at("%arena", self._export.table)
        f.copy(filled, template, table.template.size)
        leaves = f.words(len(table.leaves))
        for number, atom in enumerate(table.leaves):
            f.store(f"i64 {self._leaf(atom)}", leaves, number)
        fill = self._symbols.function(table.source("fill"), table.source, is_kernel=False)
        stores = self._symbols.constant(table.stores.tobytes())
        f.do(f"call void {fill}(ptr {leaves}, ptr {filled}, ptr {stores}, i64 {len(table.stores)})")
        return filled

    def _run_stage(self, stage: Stage, image: Image) -> None:
        """Through the executor where there are threads. With one, steps are plain calls, which need no system."""
        f, export, frame = self._f, self._export, self._frame
        table = self._filled_table(image)
        ends = [self._pointers[place] for place in (*stage.inputs, *stage.outputs)]
        pointers = ["%arena", self._symbols.constant(image.weights), table, *ends]
        kernels = [self._symbols.function(*kernel, is_kernel=True) for kernel in image.kernels.items()]
        stored = [*pointers, *kernels] if export.threads > 1 else pointers
        addresses = f.words(len(stored))
        for place, pointer in enumerate(stored):
            f.store(f"ptr {pointer}", addresses, place)
        f.do(f"store [{len(Frame) + 1} x i64] zeroinitializer, ptr {frame}")
        scratch = f.at("%arena", export.plan.layout.size)
        spare = f.at(frame, 8 * len(Frame))
        fault = f.at(frame, 8 * Frame.FAULT)  # A kernel's flag is the code that the run gives.
        if export.threads > 1:
            words = {Frame.STEPS: table, Frame.ADDRESSES: addresses, Frame.SCRATCH: scratch, Frame.STOP: spare}
            for word, pointer in words.items():
                f.store(f"ptr {pointer}", frame, word)
            f.store(f"i64 {len(image.can_fault)}", frame, Frame.STEP_COUNT)
            f.store(f"i64 {scratch_stride(export.plan.memory.scratch, export.threads)}", frame, Frame.SCRATCH_STRIDE)
            step = f.emit(f"call i64 @execute(ptr {f.at('%arena', export.pool)}, ptr {frame})")
            self._fail_if(f"icmp sge i64 {step}, 0", f.emit(f"load i32, ptr {fault}"))
            return
        for number, can_fault in enumerate(image.can_fault):
            first = number * len(Record)
            record = image.table.template.view(INT64)[first:]
            if not record[Record.KERNEL]:
                continue
            tasks = f.load(table, first + Record.TASKS)
            for _ in f.when(f"icmp sgt i64 {tasks}, 0"):
                f.store("i64 -1", spare, 0)
                kernel = kernels[record[Record.KERNEL] - len(pointers)]
                operands = f"ptr {f.at(table, 8 * (first + record[Record.ARGUMENTS]))}, ptr {addresses}"
                f.do(f"call void {kernel}({operands}, i64 0, i64 {tasks}, ptr {scratch}, ptr {spare}, ptr {fault})")
            if can_fault:
                flag = f.emit(f"load i32, ptr {fault}")
                self._fail_if(f"icmp ne i32 {flag}, 0", flag)


def _tabulated(atom: Atom, counts: dict[str, int]) -> np.ndarray:
    if math.prod(counts.values()) > _MOST_TABULATED:
        raise error(
            f"the size {Expr({(atom,): 1})} would need a table of over {_MOST_TABULATED:,} entries",
            f"give one of {quoted(counts)} a fixed size with shapes= (--shape), or a smaller capacity",
        )
    points = itertools.product(*map(range, counts.values()))
    return np.array([Sizes(dict(zip(counts, point))).of_atom(atom) for point in points], INT64)
