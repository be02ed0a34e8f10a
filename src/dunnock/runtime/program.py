"""The one compiled program that sessions and trainers host: a compiled graph, its memory plan, and its state."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dunnock.backends import pages
from dunnock.backends.protocol import Binder, Executable
from dunnock.ir import dims
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import error
from dunnock.ir.types import TEXT, Array, DType
from dunnock.runtime.compiled_graph import CompiledGraph, MemoryPlan
from dunnock.runtime.instructions import Assign, Check, FindSize, Stage

if TYPE_CHECKING:
    from dunnock.backends.watching import Watch

_MOST_BINDINGS = 64
_GROWTH = 1.5
_MOST_SPARE_BYTES = 1 << 30
"""Bounds that would take more than this are not cheap, and the capacity follows the data instead."""

Watcher: TypeAlias = Callable[[Stage, Sizes, MemoryPlan], "Watch"]
Allocator: TypeAlias = Callable[[int, tuple[int, ...], DType], Array]
"""Gives the array for an output, from its number, shape and type."""


class Arena:
    """The working memory that the programs of one session or trainer share, since only one runs at a time."""

    def __init__(self) -> None:
        self.block = pages.allocate(0)
        self.watcher: Watcher | None = None
        self.programs: weakref.WeakSet[CompiledProgram] = weakref.WeakSet()

    def watch(self, watcher: Watcher | None) -> None:
        self.watcher = watcher
        self._unbind()

    def reserve(self, size: int) -> None:
        if size > self.block.size:
            self._unbind()
            self.block = pages.allocate(0)  # So that the old block and the new are never held together.
            self.block = pages.allocate(size)

    def _unbind(self) -> None:
        for program in self.programs:
            program.unbind()


class _Binding:
    """All that follows from one set of sizes. Each part is made when a run first reaches it."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.executables: dict[Stage, Executable] = {}
        self.views: dict[int, Array] = {}
        self.shapes: dict[int, tuple[int, ...]] = {}
        self.passed: set[Check] = set()
        self.direct: Executable | None = None
        self.outputs: list[tuple[int, tuple[int, ...], DType]] = []
        """What `direct` must be given, as an `Allocator` is asked for it."""


class _States:
    """A run reads one set and writes the other, so one that fails or is cancelled changes no state."""

    def __init__(self, firsts: Sequence[Array]) -> None:
        self._firsts = firsts
        self.current = [np.array(first, order="C") for first in firsts]
        self.following = [np.empty_like(state) for state in self.current]

    def advance(self) -> None:
        self.current, self.following = self.following, self.current

    def reset(self) -> None:
        for state, first in zip(self.current, self._firsts):
            state[...] = first


class _Outgrown(Exception):
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes


def new_array(number: int, shape: tuple[int, ...], dtype: DType) -> Array:
    return np.empty(shape, dtype)


class CompiledProgram:
    """The graph's last inputs and outputs are the `states`, given here by their first values."""

    def __init__(self, compiled: CompiledGraph, arena: Arena, states: Sequence[Array] = ()) -> None:
        self.compiled = compiled
        self.plan: MemoryPlan | None = None
        self._arena = arena
        self._states = _States(states)
        self.output_count = compiled.end_count - compiled.input_count - len(states)
        self._unset: list[Any] = [None] * (len(compiled.types) - compiled.end_count)
        self._keeping: list[Any] = [stage.program for stage in compiled.stages if hasattr(stage.program, "recall")]
        arena.programs.add(self)
        self.unbind()

    def recall(self) -> None:
        """Call before the arrays of kept inputs are read or written, since a device may hold newer values."""
        for program in self._keeping:
            program.recall()

    def reset(self) -> None:
        self.recall()
        self._states.reset()

    def unbind(self) -> None:
        self._bindings: dict[Hashable, _Binding] = {}
        self._binders: dict[Stage, Binder] = {}

    def adopt(self, plan: MemoryPlan) -> None:
        """No memory is taken before the first run."""
        self.plan = plan
        self.unbind()

    def holds(self, sizes: Sizes) -> bool:
        return self.plan is not None and self.plan.holds(self.compiled.needs[None], sizes)

    def _grow(self, sizes: Sizes) -> None:
        """The first plan is exact. Later ones leave room, so that sizes which creep up are seldom planned again."""
        compiled = self.compiled
        present = compiled.capacity_for(compiled.at_least(sizes))
        capacity = compiled.capacity_for(compiled.at_least(sizes), compiled.at_bounds(sizes))
        if max((capacity[need] - size for need, size in present.items()), default=0) > _MOST_SPARE_BYTES:
            capacity = present
        for need, old in self.plan.capacity.items() if self.plan else ():
            capacity[need] = old if capacity[need] <= old else max(capacity[need], int(old * _GROWTH))
        self.adopt(compiled.plan(sizes, capacity))

    def _remembered(self, key: Hashable) -> _Binding | None:
        # Taken out and put back, which leaves the least recently used first.
        if (binding := self._bindings.pop(key, None)) is not None:
            self._bindings[key] = binding
        return binding

    def _remember(self, key: Hashable, sizes: Sizes) -> _Binding:
        if len(self._bindings) >= _MOST_BINDINGS:
            del self._bindings[next(iter(self._bindings))]
        self._bindings[key] = binding = _Binding(sizes)
        return binding

    def _bind_inputs(self, key: Hashable, sizes: Sizes) -> _Binding:
        """No size reaches a kernel, or the planner, before the rules of the very nodes that run have held for it."""
        self.compiled.requirements.check(sizes)
        if not self.holds(sizes):
            self._grow(sizes)
        assert self.plan is not None
        self._arena.reserve(self.plan.layout.size + self.plan.memory.scratch)
        binding = self._remember(key, sizes)
        first = self.compiled.instructions[0]
        assert isinstance(first, Check)
        binding.passed.add(first)
        return binding

    def _bind_found(self, before: _Binding, size: FindSize, check: Check, value: int) -> _Binding:
        symbols = {**before.sizes.symbols, size.name: value}
        key = (size, *symbols.items())
        if (binding := self._remembered(key)) is not None:
            return binding
        if not 0 <= value <= dims.LARGEST_SYMBOL:
            cause = f"its result would have an extent of {value}"
            raise error(cause, f"give inputs that make it from 0 to {dims.LARGEST_SYMBOL}", size.origin)
        sizes = check.requirements.check(Sizes(symbols))
        assert self.plan is not None
        if not self.plan.holds(self.compiled.needs[size.name], sizes):
            raise _Outgrown(sizes)
        binding = self._remember(key, sizes)
        binding.passed.add(check)
        return binding

    def _executable(self, stage: Stage, binding: _Binding) -> Executable:
        plan, block, watcher = self.plan, self._arena.block, self._arena.watcher
        assert plan is not None
        if stage not in self._binders:
            offsets = plan.layout.offsets
            memory = {each: block[offsets[each] :][: plan.room_for(each.size)] for each in stage.program.buffers}
            self._binders[stage] = stage.program.place(memory, block[plan.layout.size :][: plan.memory.scratch])
        watch = None if watcher is None else watcher(stage, binding.sizes, plan)
        binding.executables[stage] = executable = self._binders[stage](binding.sizes, watch)
        return executable

    def _shape(self, place: int, binding: _Binding) -> tuple[int, ...]:
        if place not in binding.shapes:
            binding.shapes[place] = binding.sizes.shape(self.compiled.types[place].shape)
        return binding.shapes[place]

    def _view(self, place: int, binding: _Binding) -> Array:
        if place not in binding.views:
            assert self.plan is not None
            type = self.compiled.types[place]
            start = self.plan.layout.offsets[self.compiled.arena_buffers[place]]
            block = self._arena.block[start : start + binding.sizes(type.nbytes)]
            binding.views[place] = block.view(type.dtype).reshape(self._shape(place, binding))
        return binding.views[place]

    def direct(self, key: Hashable) -> Executable | None:
        """Does a run under `key` on given outputs without the interpreter, where the program is one plain stage."""
        binding = self._bindings.get(key)
        return None if binding is None else binding.direct

    def _direct(self, binding: _Binding) -> Executable | None:
        """A tiny model would feel the interpreter."""
        compiled = self.compiled
        if len(compiled.instructions) != 2 or compiled.updates:
            return None
        (stage,) = compiled.stages
        if [*stage.inputs, *stage.outputs] != list(range(compiled.end_count)):
            return None
        execute = binding.executables[stage]
        states = self._states
        if not states.current:
            return execute

        def execute_with_states(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            execute([*inputs, *states.current], [*outputs, *states.following])
            states.advance()

        return execute_with_states

    def run(
        self, inputs: Sequence[Array], key: Hashable, sizes_of: Callable[[], Sizes], allocate: Allocator = new_array
    ) -> list[Array]:
        """`key` stands for the inputs' sizes. `sizes_of` is asked for those only if the key is new."""
        while True:
            binding = self._remembered(key) or self._bind_inputs(key, sizes_of())
            if binding.direct is not None:
                outputs = list(itertools.starmap(allocate, binding.outputs))
                binding.direct(inputs, outputs)
                return outputs
            ends = [*inputs, *self._states.current, *[None] * self.output_count, *self._states.following]
            arrays: list[Any] = [*ends, *self._unset]
            for output, updated in self.compiled.updates.items():
                arrays[output] = arrays[updated]
            try:
                self._interpret(binding, arrays, allocate)
            except _Outgrown as outgrown:
                self._grow(outgrown.sizes)
                continue
            self._states.advance()
            outputs = arrays[self.compiled.input_count :][: self.output_count]
            binding.direct = self._direct(binding)
            if binding.direct is not None:
                binding.outputs = [(number, output.shape, output.dtype) for number, output in enumerate(outputs)]
            return outputs

    def _interpret(self, binding: _Binding, arrays: list[Any], allocate: Allocator) -> None:
        """`arrays` holds the tensors that lie outside the arena, by place. An output is made once its size is known."""
        compiled = self.compiled
        instructions = compiled.instructions

        def read(place: int) -> Array:
            return self._view(place, binding) if place in compiled.arena_buffers else arrays[place]

        def written(place: int) -> Array:
            if place >= compiled.end_count and place not in compiled.arena_buffers:
                if arrays[place] is None or arrays[place].shape != self._shape(place, binding):
                    arrays[place] = np.empty(self._shape(place, binding), TEXT)
            elif place < compiled.end_count and arrays[place] is None:
                number = place - compiled.input_count
                arrays[place] = allocate(number, self._shape(place, binding), compiled.types[place].dtype)
            return read(place)

        ready: dict[int, Callable[[], object]] = {}  # For a loop's later turns: instructions, with their operands.
        following = 1
        while following < len(instructions):
            instruction = instructions[following]
            following += 1
            if following in ready:
                ready[following]()
            elif isinstance(instruction, Stage):
                execute = binding.executables.get(instruction) or self._executable(instruction, binding)
                operands = list(map(read, instruction.inputs)), list(map(written, instruction.outputs))
                ready[following] = partial(execute, *operands)
                ready[following]()
            elif isinstance(instruction, FindSize):
                check = instructions[following]
                assert isinstance(check, Check)
                binding = self._bind_found(binding, instruction, check, int(read(instruction.place).item()))
                ready.clear()
            elif isinstance(instruction, Check):
                if instruction not in binding.passed:
                    instruction.requirements.check(binding.sizes)
                    binding.passed.add(instruction)
            elif isinstance(instruction, Assign):
                ready[following] = partial(np.copyto, written(instruction.destination), read(instruction.source))
                ready[following]()
            elif instruction.unless is None or not read(instruction.unless).item():
                following = instruction.target
