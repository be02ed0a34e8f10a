"""A model as the way to make its module, and what the cache remembers of it, so that it need seldom be made."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import numpy as np

from dunnock.backends.cache import Cache
from dunnock.ir.dims import substitute
from dunnock.ir.errors import error
from dunnock.ir.info import TensorInfo, shown
from dunnock.ir.runs import RUN_NUMBER, first_run_number
from dunnock.ir.types import TEXT

if TYPE_CHECKING:
    from dunnock.ir.module import Declared, Module

T = TypeVar("T")
_COMPILING_PACKAGES = ("flatbuffers", "google", "llvmlite", "ml_dtypes", "onnx", "tflite")


class Source(Protocol):
    """The files that a module was read from."""

    cache: Cache
    key: str

    @property
    def is_kept(self) -> bool: ...

    def keep(self) -> bool:
        """Copy them into the cache, if they are still what was read. Only then may anything be stored for them."""

    def store(self, name: str, payload: bytes) -> None:
        """Under `key` and `name`: now, or once they are kept."""


class Outline(NamedTuple):
    """What most programs ask of a model."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    is_whole: bool
    has_states: bool
    has_weights: bool
    default_sizes: dict[str, int]
    metadata: dict[str, str]


def _describe(ends: Mapping[str, Declared], module: Module) -> tuple[TensorInfo, ...]:
    sizes = module.default_sizes if module.shows_default_sizes else {}

    def info(name: str, end: Declared) -> TensorInfo:
        dtype: Any = np.dtype(object) if end.dtype == TEXT else end.dtype
        shape: Any = end.shape and shown(tuple(substitute(extent, sizes) for extent in end.shape))
        kinds: dict[str, Any] = {"is_sequence": end.is_sequence, "is_optional": end.is_optional}
        kinds["keys"] = module.output_keys.get(name)
        return TensorInfo(name=name, dtype=dtype, shape=shape, quantization=end.quantization, **kinds)

    return tuple(info(name, end) for name, end in ends.items())


def _outline(module: Module) -> Outline:
    inputs, outputs = (_describe(ends, module) for ends in (module.declared_inputs, module.declared_outputs))
    has_weights = module.unset_weights.isdisjoint(module.weights)
    return Outline(
        inputs, outputs, module.is_whole, bool(module.states), has_weights, module.default_sizes, module.metadata
    )


@contextmanager
def needing_the_full_install() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as failure:
        if (package := str(failure.name).partition(".")[0]) not in _COMPILING_PACKAGES:
            raise
        raise error(
            f"the cache lacks this model for this CPU, precision and release, and {package!r} is not installed",
            "fill the cache on another machine with `dunnock compile MODEL --cpu NAME -o DIR` and set "
            "DUNNOCK_CACHE_DIR to it, or run `pip install dunnock` to get what compiling needs",
        ) from None


class Remembered:
    """Facts about what `steps` make of `source`. Without a source, they are held only in memory."""

    def __init__(self, source: Source | None, steps: str) -> None:
        self.source = source
        self._steps = steps
        self._facts: dict[str, Any] = {}

    @property
    def key(self) -> str:
        assert self.source is not None
        return f"{self.source.key} {self._steps}"

    def recalled(self, name: str, find: Callable[[], T]) -> T:
        """A fact that follows from this model alone. It is found only if the cache lacks it."""
        if name not in self._facts:
            if (fact := self.stored(name)) is None:
                with needing_the_full_install():
                    fact = [find()]
                self.store(name, fact[0])
            self._facts[name] = fact[0]
        return self._facts[name]  # type: ignore[no-any-return]

    def stored(self, name: str) -> list[Any] | None:
        """The fact, in a list."""
        if self.source is None or not self.source.is_kept:
            return None
        with needing_the_full_install():
            payload = self.source.cache.read(f"{self.key} {name}")
            return None if payload is None else [pickle.loads(payload)]

    def store(self, name: str, fact: object) -> None:
        if self.source is not None:
            self.source.store(f"{self._steps} {name}", pickle.dumps(fact))


class Recipe(Remembered):
    """`steps` say how `make` gets its module from `source`. Without a source, nothing is cached."""

    def __init__(
        self, make: Callable[[], Module], source: Source | None = None, steps: str = "", parent: Recipe | None = None
    ) -> None:
        super().__init__(source, steps)
        self._make: Callable[[], Module] | None = make
        self._module: Module | None = None
        self._parent = parent
        self.first_run: Any = first_run_number() if parent is None else parent.first_run

    @staticmethod
    def of(module: Module) -> Recipe:
        recipe = Recipe(lambda: module)
        recipe.first_run = module.states.get(RUN_NUMBER, recipe.first_run)
        recipe.module()
        return recipe

    def module(self) -> Module:
        if (module := self._module) is None:
            assert self._make is not None
            with needing_the_full_install():
                module = self._make()
            if module.states.get(RUN_NUMBER, self.first_run) != self.first_run:
                module = module.relabelled(states=module.states | {RUN_NUMBER: self.first_run})
            for array in module.weights.values():
                array.flags.writeable = False
            self._module = module
            if self.source is None:  # Or it would hold the module that this one was made from.
                self._make = self._parent = None
        return module

    def release(self) -> None:
        """Let go of the file's weights, if the cache can give them again."""
        if self.source is not None and self.source.is_kept:
            self._module = None
            if self._parent is not None:
                self._parent.release()

    def put_away(self) -> None:
        """Release the weights, after copying the files into the cache if that is still to do."""
        if self.source is not None and self.source.keep():
            self.release()

    @property
    def outline(self) -> Outline:
        return self.recalled("outline", lambda: _outline(self.module()))

    def then(self, step: str | None, change: Callable[[Module], Module]) -> Recipe:
        """`step` must say all that `change` depends on, or be None. A change that fails does so here."""
        source = None if step is None else self.source
        recipe = Recipe(lambda: change(self.module()), source, f"{self._steps} {step}", self)
        recipe.outline  # noqa: B018
        return recipe
