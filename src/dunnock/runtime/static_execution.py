"""Runs a model whose whole graph is known before a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dunnock.backends.protocol import Executable
from dunnock.ir import dims
from dunnock.ir.dims import Sizes
from dunnock.ir.runs import RUN_NUMBER
from dunnock.ir.types import Array, DType
from dunnock.runtime.binding import ShapesByName, Signature, for_caller
from dunnock.runtime.buffers import check_buffers
from dunnock.runtime.compiled_graph import CompiledGraph, MemoryPlan, MemoryUse
from dunnock.runtime.outputs import OutputPool
from dunnock.runtime.program import Allocator, Arena, CompiledProgram, Watcher, new_array
from dunnock.runtime.program_store import ProgramStore

if TYPE_CHECKING:
    from dunnock.runtime.placement import Placement

_LEAST_POOLED_OUTPUTS = 4
"""A decoder has two for each layer. With fewer, memory that is kept would cost more than it saves."""
_PLAIN = 0x101
"""NumPy's flags for C-contiguous and aligned."""


def _repeater(
    execute: Executable,
    input_names: Iterable[str],
    arrays: Sequence[Array],
    output_names: Sequence[str],
    results: Sequence[Array],
) -> Callable[[Any], dict[str, Any] | None]:
    """Runs inputs that are just like `arrays`, and gives None for any others. A tiny model would feel more checks."""
    expected = [(name, array.shape, array.dtype) for name, array in zip(input_names, arrays)]
    made = [(name, result.shape, result.dtype) for name, result in zip(output_names, results)]
    count, plain, empty = len(expected), np.ndarray, np.empty

    def run(inputs: Any) -> dict[str, Any] | None:
        if type(inputs) is not dict or len(inputs) != count:
            return None
        given, outputs = [], {}
        for name, shape, dtype in expected:
            x = inputs.get(name)
            if type(x) is not plain or x.shape != shape or x.dtype != dtype or x.flags.num & _PLAIN != _PLAIN:
                return None
            given.append(x)
        for name, shape, dtype in made:
            outputs[name] = empty(shape, dtype)
        execute(given, [*outputs.values()])
        return outputs

    return run


class _Ends(NamedTuple):
    signature: Signature
    output_names: tuple[str, ...]
    states: dict[str, Array]


def whole_program(store: ProgramStore, shapes: ShapesByName | None = None) -> tuple[CompiledGraph, _Ends]:
    def draft() -> tuple[CompiledGraph, _Ends]:
        from dunnock.runtime.module_inputs import graph_with_states_last, signature_of, sizes_from_shapes

        backends, module = store.backends, store.recipe.module()
        if shapes is not None:
            sizes_from_shapes(module, shapes)  # So that wrong ones are refused before the long work.
        kept = {name: name for name in module.states}
        compiled = CompiledGraph(graph_with_states_last(module), backends, store.hints, is_draft=True, kept=kept)
        return compiled, _Ends(signature_of(module), tuple(module.outputs), module.states)

    return store.find("whole") or store.compile("whole", draft)


class StaticExecution:
    """A session's side of its one program: names, checks of the caller's arrays, and the shapes that it declared."""

    def __init__(self, store: ProgramStore, shapes: ShapesByName | None) -> None:
        self._compiled, (self._signature, self._output_names, states) = whole_program(store, shapes)
        results = self._compiled.types[self._compiled.input_count :][: len(self._output_names)]
        self._has_text = any(type.dtype.kind == "T" for type in results)
        changing = [
            at for at, type in enumerate(results) if not dims.is_static(type.shape) and type.dtype.kind in "fiu"
        ]
        self._pool = OutputPool(changing) if len(changing) >= _LEAST_POOLED_OUTPUTS else None
        self._arena = Arena()
        firsts = [store.recipe.first_run if name == RUN_NUMBER else first for name, first in states.items()]
        self._program = CompiledProgram(self._compiled, self._arena, firsts)
        self._declared = None if shapes is None else self._compiled.plan(self._signature.declared_sizes(shapes))
        if self._declared is not None and not self._compiled.data_sizes:
            self._program.adopt(self._declared)
        self._again: Callable[[Any], dict[str, Any] | None] | None = None

    @property
    def placement(self) -> Placement:
        return self._compiled.placement

    def declared_plan(self) -> MemoryPlan:
        if self._declared is None:
            self._declared = self._compiled.plan(self._signature.declared_sizes(None))
        return self._declared

    def memory(self) -> MemoryUse:
        """Where data decides a size that has no bound, it is what the runs so far have needed."""
        if any(size.bound is None for size in self._compiled.data_sizes) and self._arena.block.size:
            assert self._program.plan is not None
            return self._program.plan.memory
        self._compiled.check_bounded("knowing its memory before a run")
        return self.declared_plan().memory

    def watch(self, watcher: Watcher | None) -> None:
        self._again = None
        self._arena.watch(watcher)

    def reset(self) -> None:
        self._program.reset()

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Array] | None = None) -> dict[str, Any]:
        if out is None and self._again is not None and (outputs := self._again(inputs)) is not None:
            return outputs
        self._again = None  # It must not keep an arena that is about to be replaced.
        arrays = self._signature.arrays(inputs)
        shapes = tuple([array.shape for array in arrays])
        sizes_of = partial(self._sizes, shapes)
        allocate = (self._pool or new_array) if out is None else self._allocator(out, arrays, sizes_of())
        results = self._program.run(arrays, shapes, sizes_of, allocate)
        is_plain = not self._has_text and all(array.dtype.kind in "fiu" for array in arrays)
        if is_plain and self._pool is None and (direct := self._program.direct(shapes)) is not None:
            self._again = _repeater(direct, self._signature.inputs, arrays, self._output_names, results)
        return dict(zip(self._output_names, map(for_caller, results) if self._has_text else results))

    def _sizes(self, shapes: Sequence[tuple[int, ...]]) -> Sizes:
        return self._signature.sizes(dict(zip(self._signature.inputs, shapes)))

    def _allocator(self, out: Mapping[str, Array], inputs: Sequence[Array], sizes: Sizes) -> Allocator:
        """The caller's arrays are checked before the run, but for the extents that it has yet to find."""
        self._compiled.requirements.check(sizes)
        expected = {}
        for name, type in zip(self._output_names, self._compiled.types[self._compiled.input_count :]):
            is_known = all(dims.names_in(extent) <= sizes.symbols.keys() for extent in type.shape)
            given = out.get(name) if isinstance(out, Mapping) else None
            expected[name] = (sizes.shape(type.shape) if is_known else np.shape(given), type.dtype)  # type: ignore[arg-type]
        check_buffers(out, expected, inputs)

        def allocate(number: int, shape: tuple[int, ...], dtype: DType) -> Array:
            name = self._output_names[number]
            if name not in out:
                return np.empty(shape, dtype)
            check_buffers({name: out[name]}, {name: (shape, dtype)}, [])
            return out[name]

        return allocate
