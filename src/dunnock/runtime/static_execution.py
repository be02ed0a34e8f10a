"""Runs a model whose whole graph is known before a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.backends.protocol import Backend, Executable
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.types import Array, DType
from dunnock.runtime.binding import Requirements, ShapesByName, Signature, for_caller, signature_of
from dunnock.runtime.buffers import check_buffers
from dunnock.runtime.compiled_graph import CompiledGraph, MemoryPlan, MemoryUse, Run
from dunnock.runtime.partition import Hints
from dunnock.runtime.workspace import Watcher, Workspace

_PLAIN = 0x101
"""NumPy's flags for C-contiguous and aligned."""


def _repeater(
    execute: Executable,
    input_names: Iterable[str],
    arrays: Sequence[Array],
    output_names: Sequence[str],
    results: Sequence[tuple[tuple[int, ...], DType]],
) -> Callable[[Any], dict[str, Any] | None]:
    """Runs inputs that are just like `arrays`, and gives None for any others. A tiny model would feel more checks."""
    expected = [(name, array.shape, array.dtype) for name, array in zip(input_names, arrays)]
    made = [(name, *result) for name, result in zip(output_names, results)]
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


def graph_with_states_last(module: Module) -> Graph:
    held = module.graph
    return Graph(
        module.inputs | {name: held.inputs[name] for name in module.states},
        module.outputs | {name: held.outputs[name] for name in module.states},
    )


class StaticExecution:
    def __init__(self, module: Module, backends: Sequence[Backend], shapes: ShapesByName | None, hints: Hints) -> None:
        graph = graph_with_states_last(module)
        self._signature: Signature = signature_of(module)
        self._requirements = Requirements(graph.nodes)
        self._first_states = self._states = [np.array(state, order="C") for state in module.states.values()]
        self._output_names = tuple(module.outputs)
        self._has_text = any(value.dtype.kind == "T" for value in module.outputs.values())
        sizes = None if shapes is None else self._requirements.check(self._signature.declared_sizes(shapes))
        self._compiled = CompiledGraph(graph, backends, hints)
        self._declared = None if sizes is None else self._compiled.plan(sizes)
        self._workspace = Workspace()
        self._again: Callable[[Any], dict[str, Any] | None] | None = None
        self.placement = self._compiled.placement

    def declared_plan(self) -> MemoryPlan:
        if self._declared is None:
            self._declared = self._compiled.plan(self._requirements.check(self._signature.declared_sizes(None)))
        return self._declared

    def memory(self) -> MemoryUse:
        return self.declared_plan().memory

    def watch(self, watcher: Watcher | None) -> None:
        self._again = None
        self._workspace.watch(watcher)

    def reset(self) -> None:
        self._states = self._first_states

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Array] | None = None) -> dict[str, Any]:
        if out is None and self._again is not None and (outputs := self._again(inputs)) is not None:
            return outputs
        self._again = None  # It must not keep an arena that is about to be replaced.
        arrays = self._signature.arrays(inputs)
        shapes = tuple([array.shape for array in arrays])
        run = self._workspace.find(shapes) or self._bind(shapes)
        if out is None:
            results = run(arrays + self._states)
        else:
            check_buffers(out, dict(zip(self._output_names, run.results)), arrays)
            results = run(arrays + self._states, {self._output_names.index(name): out[name] for name in out})
        self._states = results[len(self._output_names) :]
        if (
            run.direct is not None
            and not self._states
            and not self._has_text
            and all(array.dtype.kind in "fiu" for array in arrays)
        ):
            self._again = _repeater(run.direct, self._signature.inputs, arrays, self._output_names, run.results)
        return dict(zip(self._output_names, map(for_caller, results) if self._has_text else results))

    def _bind(self, shapes: tuple[tuple[int, ...], ...]) -> Run:
        sizes = self._requirements.check(self._signature.sizes(dict(zip(self._signature.inputs, shapes))))
        plan = self._declared
        if plan is None or plan.sizes.symbols != sizes.symbols:
            plan = self._compiled.plan(sizes)
        return self._workspace.bind(shapes, self._compiled, plan)
