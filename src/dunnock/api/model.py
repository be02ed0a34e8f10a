"""A loaded model."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from dunnock.backends.cores import usable_cores
from dunnock.backends.protocol import Options
from dunnock.ir.collector import young_collections_only
from dunnock.ir.counts import is_count
from dunnock.ir.errors import error, quoted, within_memory
from dunnock.ir.info import TensorInfo
from dunnock.ir.runs import RUN_NUMBER
from dunnock.ir.types import Array
from dunnock.runtime.recipe import Recipe
from dunnock.runtime.session import Session

if TYPE_CHECKING:
    from dunnock.ir.module import Module

_PRECISIONS = ("float32", "bfloat16", "float16")
_MOST_THREADS = 1024
_LONGEST_STEP = 1000


def checked_options(threads: int | None, precision: str) -> Options:
    threads = usable_cores() if threads is None else threads
    if not is_count(threads) or threads > _MOST_THREADS:
        raise error(
            f"threads must be a whole number from 1 to {_MOST_THREADS}, but is {threads!r}",
            "give such a number, or leave it out to use every core",
        )
    if precision not in _PRECISIONS:
        raise error(f"there is no precision called {precision!r}", f"choose one of {quoted(_PRECISIONS)}")
    return Options(threads=int(threads), precision=precision)


class Model:
    """Made by `dunnock.load` or a `GraphBuilder`. Immutable, and can be pickled."""

    __slots__ = ("_recipe",)

    def __init__(self, module: Module | Recipe) -> None:
        self._recipe = module if isinstance(module, Recipe) else Recipe.of(module)

    @property
    def _module(self) -> Module:
        return self._recipe.module()

    def __reduce__(self) -> tuple[type[Model], tuple[Module]]:
        return Model, (self._module,)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._recipe.outline.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._recipe.outline.outputs

    @property
    def weights(self) -> Mapping[str, Array]:
        """Read-only arrays, by their names in the file."""
        return MappingProxyType(self._module.weights)

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """Of all that its nodes compute, in order, outside any branch or loop."""
        return tuple(self._module.tensor_names)

    def with_outputs(self, names: Sequence[str]) -> Model:
        """A model that gives these tensors, in the file's layout and types. A node's name stands for its result."""
        return changed(self, "tensors.with_outputs", names)

    def specialize(
        self, *, shapes: Mapping[str, Sequence[int]] | None = None, values: Mapping[str, Any] | None = None
    ) -> Model:
        """A model whose inputs have these `shapes` and no others, and that holds `values` in the place of those inputs.

        A value is an array, a number or a list, that its input's type can hold. What depended on them is settled now.
        """
        if all(each is None or (isinstance(each, Mapping) and not each) for each in (shapes, values)):
            return self
        return changed(self, "specializing.specialize", shapes, values)

    def with_state(self, pairs: Mapping[str, str]) -> Model:
        """A model in which each of these inputs, and the output that it maps to, are one variable tensor.

        It starts at zero, and a session keeps it from run to run. Its shape must be fixed, if need be by `specialize`.
        """
        return changed(self, "specializing.with_states", pairs)

    def compile(
        self,
        *,
        backends: Sequence[str] = ("cpu", "reference"),
        threads: int | None = None,
        precision: str = "float32",
        shapes: Mapping[str, Sequence[int]] | None = None,
        hints: Mapping[str, str] | None = None,
    ) -> Session:
        """Prepare the model to run.

        Each node goes to the first of `backends` that supports it, and no other is used. `threads` defaults to the
        cores that the process may use. `precision` is the least that arithmetic may drop to. `shapes` sizes the
        dynamic inputs ahead, for `Session.memory`; other sizes still run. `hints` maps a node's name to the one of
        `backends` that is asked first for it.
        """
        return Session(self._recipe, backends, checked_options(threads, precision), shapes, hints)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a standard TFLite file if the name ends in `.tflite`, and otherwise a standard ONNX one.

        A name that ends as another format's does, such as `.pt`, is refused.
        ONNX weights beyond 2 GiB go into a second file, whose name gains `.data`.

        If anything fails, a file that was at `path` stays as it was.
        """
        from pathlib import Path

        from dunnock.api.contents import contents_of
        from dunnock.formats.atomic import write_together

        if not isinstance(path, str | os.PathLike):
            raise error(f"a model cannot be saved to a {type(path).__name__}", "give a path")
        write_together(contents_of(self._module, Path(os.path.expanduser(path))))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(info.name for info in end) for end in (self.inputs, self.outputs))
        return f"<dunnock.Model ({inputs}) -> ({outputs})>"


def _spelled(argument: object) -> str:
    """Text that is the same for no other argument. Raises ValueError for one that has none, or only a long one."""
    if (
        isinstance(argument, np.ndarray | np.generic)
        and argument.size <= _LONGEST_STEP
        and argument.dtype.kind in "biuf"
    ):
        return f"{argument.dtype}{argument.shape}{argument.tobytes().hex()}"
    if type(argument) is dict:
        return f"{{{','.join(map(_spelled, argument.items()))}}}"
    if isinstance(argument, list | tuple) and len(argument) <= _LONGEST_STEP:
        return f"[{','.join(map(_spelled, argument))}]"
    if argument is None or type(argument) in (bool, int, float, str):
        return repr(argument)
    raise ValueError


def changed(model: Model, function: str, *arguments: object) -> Model:
    """By the function of `dunnock.api` that has this name. It is imported only if the cache lacks the result."""
    try:
        step: str | None = f"{function}{_spelled(arguments)}"
        arguments = copy.deepcopy(arguments)  # They may be read again, long after the caller has changed its own.
    except ValueError:
        step = None

    @within_memory()
    @young_collections_only()
    def change(module: Module) -> Module:
        home, _, name = function.partition(".")
        return getattr(import_module(f"dunnock.api.{home}"), name)(module, *arguments)  # type: ignore[no-any-return]

    return Model(model._recipe.then(step, change))


def uncached(model: Model) -> Model:
    """The same model, whose programs are compiled afresh and so know their tensors."""
    return Model(model._recipe.then(None, lambda module: module))


def with_matrices(model: Model) -> Model:
    """The same model, which gives the outputs of ZipMap as arrays."""
    if all(info.keys is None for info in model.outputs):
        return model
    return Model(model._recipe.then("matrices", lambda module: module.relabelled(output_keys={})))


def recipe_of(model: Model) -> Recipe:
    return model._recipe


def module_of(model: Model, work: str | None = None) -> Module:
    """With `work`, an open graph is refused here, in that job's name."""
    if work is not None:
        model._module.check_is_whole(work)
    return model._module


def with_metadata(model: Model, entries: Mapping[str, str]) -> Model:
    """The same model, which a saved file describes with these entries too."""
    added = dict(entries)
    return Model(model._recipe.then(repr(added), lambda module: module.relabelled(metadata=module.metadata | added)))


def check_has_weights(model: Model) -> None:
    if not model._recipe.outline.has_weights:
        model._module.check_has_weights()


def with_random_weights(model: Model) -> Model:
    """Accepts the random numbers in weights that no file gave, as timing can."""
    return Model(model._module.relabelled(unset_weights=frozenset()))


def states_of(model: Model) -> dict[str, Array]:
    """The file's variable tensors, with their first values."""
    return {name: first for name, first in model._module.states.items() if name != RUN_NUMBER}
