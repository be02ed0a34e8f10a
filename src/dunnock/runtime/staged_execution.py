"""Staged execution: each stage of a model is compiled when it is first reached, and then kept."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from dunnock.ir.errors import Problem, quoted, raise_any
from dunnock.ir.types import Array, fingerprint
from dunnock.runtime.binding import ShapesByName, check_is_mapping
from dunnock.runtime.buffers import check_buffers
from dunnock.runtime.compiled_graph import MemoryUse
from dunnock.runtime.graph_cache import GraphCache
from dunnock.runtime.pieces import Piece
from dunnock.runtime.program import CompiledProgram, Watcher
from dunnock.runtime.program_store import ProgramStore
from dunnock.runtime.recipe import needing_the_full_install

if TYPE_CHECKING:
    from dunnock.runtime.placement import Placement
    from dunnock.runtime.stages import Frontier

_MOST_PIECES = 512
"""Beyond this, all but the running one are dropped, so a model that is given ever new values does not grow for ever."""
_MOST_STORED_PIECES = 16
"""That one session adds to the cache. Such a model would otherwise wear out a flash disk."""
_LONGEST_PATH = 2000


class _Turning:
    """A piece on the way of a run. `path` names the answers that lead to it, unless they are too long to store."""

    piece: Piece
    program: CompiledProgram | None

    def __init__(self, path: str | None, reach: Callable[[], Frontier]) -> None:
        self.path = path
        self.following: dict[Hashable, _Turning] = {}
        self._reach = reach

    def frontier(self) -> Frontier:
        """The import is taken this far only when the cache lacks a piece from here on."""
        reached = self._reach()
        self._reach = lambda: reached
        return reached


class StagedExecution:
    def __init__(self, store: ProgramStore, shapes: ShapesByName | None) -> None:
        self._recipe = recipe = store.recipe
        self._is_caching = store.is_caching
        self._declared = {info.name: info for info in recipe.outline.inputs}
        self._graph_cache = GraphCache(store)
        self._has_run = False
        self._stored_pieces = 0
        self._first_states = recipe.recalled("states", lambda: recipe.module().states)
        self.reset()
        self._forget()
        if shapes is not None:
            recipe.recalled(f"takes {shapes!r}", lambda: self._check_shapes(shapes))

    def _check_shapes(self, shapes: ShapesByName) -> None:
        from dunnock.runtime.module_inputs import signature_of

        signature_of(self._recipe.module(), shapes).check_shapes(shapes)

    def _forget(self) -> None:
        self._roots: dict[Hashable, _Turning] = {}
        self._pieces = 0
        self._graph_cache.clear()

    def _make_room(self) -> None:
        if self._pieces > _MOST_PIECES or self._graph_cache.is_full:
            self._forget()

    @property
    def placement(self) -> Placement:
        from dunnock.runtime.placement import joined

        return joined(compiled.placement for compiled in self._graph_cache)

    def memory(self) -> MemoryUse:
        if not self._has_run:
            self._recipe.module().check_is_whole("knowing its memory before a run")
        weights = sum(compiled.weight_bytes for compiled in self._graph_cache)
        return MemoryUse(weights=weights, activations=self._graph_cache.arena.block.size, scratch=0)

    def watch(self, watcher: Watcher | None) -> None:
        self._graph_cache.arena.watch(watcher)

    def reset(self) -> None:
        self._runs = int(self._recipe.first_run)
        self._states = self._first_states

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Array] | None = None) -> dict[str, Any]:
        turning, arrays, symbols = self._enter(inputs)
        while turning.piece.questions:
            turning.piece.run(turning.program, arrays, symbols)
            self._make_room()
            turning = self._after(turning, turning.piece.answers(arrays, symbols))
        outputs = turning.piece.assembled(turning.piece.run(turning.program, arrays, symbols))
        self._runs, self._has_run = self._runs + 1, True
        states = {name: outputs.pop(name).copy() for name in self._states}
        if out is not None:  # Only now are the shapes known.
            check_buffers(out, {n: (a.shape, a.dtype) for n, a in outputs.items() if isinstance(a, np.ndarray)}, [])
            for name, array in out.items():
                array[...], outputs[name] = outputs[name], array
        self._states = states
        return outputs

    def _enter(self, inputs: Mapping[str, Any]) -> tuple[_Turning, dict[int, Array], dict[str, int]]:
        """The first piece, the arrays that it is given, and the sizes of their named dimensions."""
        self._make_room()
        tensors, structure = self._flatten(inputs)
        if structure not in self._roots:
            self._roots[structure] = self._start(inputs, structure)
        root = self._roots[structure]
        signature = root.piece.signature
        assert signature is not None
        given = signature.arrays(tensors)
        symbols = dict(signature.sizes({name: a.shape for name, a in zip(signature.inputs, given)}).symbols)
        return root, dict(enumerate([*given, np.array(self._runs, np.uint64), *self._states.values()])), symbols

    def _start(self, inputs: Mapping[str, Any], structure: Hashable) -> _Turning:
        recipe = self._recipe
        ranks = {name: _ranks(inputs.get(name), is_sequence=info.is_sequence) for name, info in self._declared.items()}

        def reach() -> Frontier:
            from dunnock.runtime.stages import Frontier

            return Frontier.first(recipe.module(), ranks)

        return self._turning(f"stage {structure}" if self._is_caching else None, reach)

    def _after(self, turning: _Turning, answers: list[Array]) -> _Turning:
        key = tuple((answer.shape, fingerprint(answer)) for answer in answers)
        if key not in turning.following:
            told = [answer.copy() for answer in answers]
            is_short = turning.path is not None and len(turning.path) + sum(x.nbytes for x in told) < _LONGEST_PATH
            path = f"{turning.path} {key}" if is_short else None
            turning.following[key] = self._turning(path, lambda: turning.frontier().answered(told))
        return turning.following[key]

    def _turning(self, path: str | None, reach: Callable[[], Frontier]) -> _Turning:
        self._pieces += 1
        turning = _Turning(path, reach)
        if path is not None and (stored := self._recipe.stored(path)) is not None:
            turning.piece, name = stored[0]
            turning.program = None if name is None else self._graph_cache.stored(name)
            if name is None or turning.program is not None:
                return turning
        path = path if self._stored_pieces < _MOST_STORED_PIECES else None
        with needing_the_full_install():
            turning.piece, turning.program, name = turning.frontier().compile(self._graph_cache, path)
        if path is not None and (name is not None or turning.program is None):
            self._stored_pieces += 1
            self._recipe.store(path, (turning.piece, name))
        return turning

    def _flatten(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Hashable]:
        """The tensors by name, and what of their arrangement the file leaves open."""
        declared = self._declared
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


def _ranks(given: Any, *, is_sequence: bool) -> Any:
    """Of a tensor, of each in a sequence, or None for an optional that is left out."""
    return None if given is None else [np.ndim(part) for part in given] if is_sequence else np.ndim(given)
