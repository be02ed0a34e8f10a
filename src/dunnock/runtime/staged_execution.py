"""Staged execution: each stage of a model is compiled when it is first reached, and then kept."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.backends.protocol import Backend
from dunnock.ir.errors import Problem, quoted, raise_any
from dunnock.ir.module import Declared, Module
from dunnock.ir.types import Array, TensorType
from dunnock.ir.values import Value
from dunnock.ops.primitives.sources import Input
from dunnock.passes.staging import RUN_NUMBER, Item, StagedGraph
from dunnock.runtime.binding import ShapesByName, Signature, check_is_mapping, for_caller, open_type, signature_of
from dunnock.runtime.buffers import check_buffers
from dunnock.runtime.compiled_graph import MemoryUse
from dunnock.runtime.graph_cache import GraphCache
from dunnock.runtime.partition import Hints
from dunnock.runtime.placement import Placement, joined
from dunnock.runtime.program import Watcher
from dunnock.runtime.stages import CompiledStage

_MOST_PIECES = 512
"""Beyond this, all but the running one are dropped, so a model that is given ever new values does not grow for ever."""
_RUN_TYPE = TensorType(np.dtype(np.uint64), ())


@dataclass(frozen=True)
class _Root:
    signature: Signature
    values: list[Value]
    piece: CompiledStage


class StagedExecution:
    def __init__(self, module: Module, backends: Sequence[Backend], shapes: ShapesByName | None, hints: Hints) -> None:
        assert isinstance(module.graph, StagedGraph)
        self._graph = module.graph
        self._graph_cache = GraphCache(backends, hints)
        self._runs = 0
        self._has_run = False
        self._first_states = self._states = module.states
        self._forget()
        signature_of(module, shapes).check_shapes(shapes)

    def _forget(self) -> None:
        self._roots: dict[Hashable, _Root] = {}
        self._pieces = 0
        self._graph_cache.clear()

    def _make_room(self) -> None:
        if self._pieces > _MOST_PIECES or self._graph_cache.is_full:
            self._forget()

    @property
    def placement(self) -> Placement:
        return joined(compiled.placement for compiled in self._graph_cache)

    def memory(self) -> MemoryUse:
        if not self._has_run:
            raise self._graph.refusal("knowing its memory before a run")
        weights = sum(compiled.weight_bytes for compiled in self._graph_cache)
        return MemoryUse(weights=weights, activations=self._graph_cache.arena.block.size, scratch=0)

    def watch(self, watcher: Watcher | None) -> None:
        self._graph_cache.arena.watch(watcher)

    def reset(self) -> None:
        self._runs = 0
        self._states = self._first_states

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Array] | None = None) -> dict[str, Any]:
        piece, arrays, symbols = self._enter(inputs)
        while piece.stage.questions:
            piece.run(arrays, symbols)
            self._make_room()
            known, following = len(piece.following), piece.next(arrays, symbols)
            self._pieces += len(piece.following) - known
            piece = following
        results = iter(piece.run(arrays, symbols))
        self._runs, self._has_run = self._runs + 1, True
        outputs = {name: _assemble(item, results) for name, item in piece.stage.outputs.items()}
        states = {name: outputs.pop(name).copy() for name in self._states}
        if out is not None:  # Only now are the shapes known.
            check_buffers(out, {n: (a.shape, a.dtype) for n, a in outputs.items() if isinstance(a, np.ndarray)}, [])
            for name, array in out.items():
                array[...], outputs[name] = outputs[name], array
        self._states = states
        return outputs

    def _enter(self, inputs: Mapping[str, Any]) -> tuple[CompiledStage, dict[Value, Array], dict[str, int]]:
        """The first piece, the arrays that it is given, and the sizes of their named dimensions."""
        self._make_room()
        tensors, structure = self._flatten(inputs)
        root = self._roots.get(structure) or self._roots.setdefault(structure, self._start(inputs))
        given = root.signature.arrays(tensors)
        symbols = dict(root.signature.sizes({name: a.shape for name, a in zip(root.signature.inputs, given)}).symbols)
        kept = [np.array(self._runs, _RUN_TYPE.dtype), *self._states.values()]
        return root.piece, dict(zip(root.values, [*given, *kept])), symbols

    def _flatten(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Hashable]:
        """The tensors by name, and what of their arrangement the file leaves open."""
        declared = self._graph.declared_inputs
        check_is_mapping(inputs, declared)
        remedy = f"use its own names: {quoted(declared)}"
        problems = [Problem(cause=f"the model has no input {n!r}", remedy=remedy) for n in inputs if n not in declared]
        tensors: dict[str, Any] = {}
        structure: list[Hashable] = []
        for name, expected in declared.items():
            given = inputs.get(name)
            if given is None:
                structure.append(None)
                if not expected.is_optional:
                    problems.append(Problem(cause=f"input {name!r} is missing", remedy="pass it"))
            elif not expected.is_sequence:
                structure.append(-1 if expected.shape is not None else np.ndim(given))
                tensors[name] = given
            elif isinstance(given, list | tuple):
                structure.append(tuple(map(np.ndim, given)))
                tensors.update((f"{name}[{place}]", part) for place, part in enumerate(given))
            else:
                cause = f"input {name!r} is a sequence, but was given a {type(given).__name__}"
                problems.append(Problem(cause=cause, remedy="pass a list of arrays"))
        raise_any(problems)
        return tensors, tuple(structure)

    def _start(self, inputs: Mapping[str, Any]) -> _Root:
        values: dict[str, Value] = {}

        def tensor(name: str, declared: Declared, given: Any) -> Value:
            return values.setdefault(name, Input(name, open_type(name, declared, np.ndim(given)))())

        items: dict[str, Item] = {}
        for name, declared in self._graph.declared_inputs.items():
            if (given := inputs.get(name)) is None:
                items[name] = None
            elif declared.is_sequence:
                items[name] = tuple(tensor(f"{name}[{place}]", declared, part) for place, part in enumerate(given))
            else:
                items[name] = tensor(name, declared, given)
        signature = Signature({name: value.type for name, value in values.items()})
        items[RUN_NUMBER] = values[RUN_NUMBER] = Input(RUN_NUMBER, _RUN_TYPE)()
        for name, first in self._states.items():
            items[name] = values[name] = Input(name, TensorType(first.dtype, first.shape))()
        self._pieces += 1
        piece = CompiledStage(self._graph.start(items), frozenset(values.values()), self._graph_cache)
        return _Root(signature, list(values.values()), piece)


def _assemble(item: Item, results: Iterator[Array]) -> Any:
    if isinstance(item, tuple):
        return [_assemble(part, results) for part in item]
    return None if item is None else for_caller(next(results))
