"""Whole compiled programs in the cache: their code, plan and packed weights, which a session maps and does not copy."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from dunnock.backends import pages
from dunnock.backends.cache import Draft
from dunnock.backends.cpu.identity import host_name, matching_names
from dunnock.backends.protocol import Backend, Options
from dunnock.ir.lazy import cached_property
from dunnock.ir.types import Array
from dunnock.runtime.compiled_graph import CompiledGraph
from dunnock.runtime.recipe import Recipe, needing_the_full_install

if TYPE_CHECKING:
    from dunnock.runtime.partition import Hints

T = TypeVar("T")
ANY_THREADS = "any"
_STORED_BACKENDS = (("cpu",), ("cpu", "reference"))


class _Writer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, draft: Draft) -> None:
        from dunnock.backends.lowering.views import Weight

        super().__init__(stream)
        self._draft = draft
        self._weight_type = Weight

    def persistent_id(self, subject: Any) -> object:
        """Each weight is packed and written by itself, so that they are never all in memory."""
        if type(subject) is self._weight_type:
            return self._draft.add(subject.contents()), subject.size
        return "options" if type(subject) is Options else None


class _Reader(pickle.Unpickler):
    def __init__(self, payload: bytes, data: Array, options: Options) -> None:
        super().__init__(io.BytesIO(payload))
        self._data = data
        self._options = options

    def persistent_load(self, place: Any) -> object:
        return self._options if place == "options" else self._data[place[0] :][: place[1]]


class ProgramStore:
    """A model's programs for one set of options. Those of other back ends than the CPU's are compiled each time."""

    def __init__(self, recipe: Recipe, backends: Sequence[str], options: Options, hints: Hints) -> None:
        self.recipe = recipe
        self.hints = dict(hints) if isinstance(hints, Mapping) else hints
        self._names = backends
        self._options = options
        is_usual = isinstance(backends, list | tuple) and tuple(backends) in _STORED_BACKENDS and not hints
        self._cpu = host_name() if is_usual and recipe.source is not None else None
        self._threads: int | str = options.threads

    @property
    def is_caching(self) -> bool:
        return self._cpu is not None

    @property
    def may_overflow(self) -> bool:
        """Where that would take the compiler to find out, it is taken to be so."""
        return self.is_caching or any(getattr(backend, "can_overflow", False) for backend in self.backends)

    @cached_property
    def backends(self) -> list[Backend]:
        from dunnock.backends.registry import create_backends

        with needing_the_full_install():
            return create_backends(self._names, self._options)

    def _key(self, name: str, cpu: str | None, threads: int | str) -> str:
        options = self._options
        return f"{self.recipe.key} {name} {options.precision} {options.computes_in_float16} {cpu} {threads}"

    def _keys(self, name: str) -> Iterator[str]:
        yield self._key(name, self._cpu, self._threads)
        if self._threads != ANY_THREADS:
            yield self._key(name, self._cpu, ANY_THREADS)
            yield from (self._key(name, cpu, ANY_THREADS) for cpu in matching_names())

    def find(self, name: str) -> tuple[CompiledGraph, Any] | None:
        if not self.is_caching or (source := self.recipe.source) is None or not source.is_kept:
            return None
        for key in self._keys(name):
            with source.cache.opened(key) as entry, needing_the_full_install():
                if entry is None:
                    continue
                compiled, extra = _Reader(entry.payload, entry.data, self._options).load()
                if all(stage.backend in self._names for stage in compiled.stages):
                    self.recipe.release()
                    return compiled, extra
        return None

    def compile(self, name: str | None, draft: Callable[[], tuple[CompiledGraph, T]]) -> tuple[CompiledGraph, T]:
        """`draft` gives a program that is not finished, and what else to store with it."""
        source = self.recipe.source if name is not None and self.is_caching else None
        with needing_the_full_install():
            from concurrent.futures import ThreadPoolExecutor

            self.backends  # noqa: B018  What lacks a compiler writes nothing.
            if source is not None and not source.is_kept:
                self.recipe.module()  # It is read from the file, before that is let go.
            with ThreadPoolExecutor(1) as copier:  # The passes leave a core idle.
                copying = copier.submit(lambda: source is not None and source.keep())
                made = draft()
        if name is not None and source is not None and copying.result():
            self.recipe.release()
            pages.give_back()
            stream = io.BytesIO()

            def fill(entry: Draft) -> bytes:
                _Writer(stream, entry).dump(made)
                return stream.getvalue()

            data = source.cache.write(self._key(name, self._cpu, self._threads), made[0].weight_bytes, fill)
            if data is not None:
                del made
                pages.give_back()
                return _Reader(stream.getvalue(), data, self._options).load()  # type: ignore[no-any-return]
        made[0].finish()
        return made
