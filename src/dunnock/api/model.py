"""A loaded model."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from dunnock.api import specializing, tensors
from dunnock.backends.cores import usable_cores
from dunnock.backends.protocol import Options
from dunnock.formats.atomic import write_atomically
from dunnock.ir.collector import young_collections_only
from dunnock.ir.dims import substitute
from dunnock.ir.errors import error, quoted, within_memory
from dunnock.ir.info import TensorInfo, shown
from dunnock.ir.module import Declared, Module
from dunnock.ir.types import TEXT, Array
from dunnock.passes.staging import RUN_NUMBER
from dunnock.runtime.session import Session

_PRECISIONS = ("float32", "bfloat16", "float16")
_MOST_THREADS = 1024
_OTHER_FORMATS = re.compile(
    r"\.(tflite|lite|tfl|litertlm|task|ini|bin|pt[h2el]?|torchscript|ckpt|safetensors|gguf|ggml|ort|h5|hdf5|keras"
    r"|mlmodel|mlpackage|engine|trt|plan|xml|param|ncnn|mnn|rknn|dlc|armnn|nnef|om|ms|pdmodel|pdiparams|caffemodel"
    r"|json|onnxjson|onnxte?xt|txtpb|textproto|prototxt|pbtxt|txt|csv|ya?ml|np[yz]|pkl|pickle|joblib"
    r"|zip|tar|t?gz|bz2|xz|zst|7z|so|o|h|py)$",
    re.IGNORECASE,
)
"""Not all but `.onnx`, since a temporary name, or one such as `model_v1.2`, promises no format."""


def _describe(ends: Mapping[str, Declared], module: Module) -> tuple[TensorInfo, ...]:
    sizes = module.default_sizes if module.shows_default_sizes else {}

    def info(name: str, end: Declared) -> TensorInfo:
        dtype: Any = np.dtype(object) if end.dtype == TEXT else end.dtype
        shape: Any = end.shape and shown(tuple(substitute(extent, sizes) for extent in end.shape))
        kinds = {"is_sequence": end.is_sequence, "is_optional": end.is_optional}
        return TensorInfo(name=name, dtype=dtype, shape=shape, quantization=end.quantization, **kinds)

    return tuple(info(name, end) for name, end in ends.items())


def checked_options(threads: int | None, precision: str) -> Options:
    threads = usable_cores() if threads is None else threads
    if isinstance(threads, bool) or not isinstance(threads, numbers.Integral) or not 1 <= threads <= _MOST_THREADS:
        raise error(
            f"threads must be a whole number from 1 to {_MOST_THREADS}, but is {threads!r}",
            "give such a number, or leave it out to use every core",
        )
    if precision not in _PRECISIONS:
        raise error(f"there is no precision called {precision!r}", f"choose one of {quoted(_PRECISIONS)}")
    return Options(threads=int(threads), precision=precision)


def _check_suffix(path: Path) -> None:
    if other := _OTHER_FORMATS.search(path.name):
        raise error(
            f"a model is saved as ONNX, but {path.name!r} names a {other[0]} file",
            f"save it as {path.name[: other.start()].removesuffix('.onnx') + '.onnx'!r}",
        )


class Model:
    """Made by `dunnock.load` or a `GraphBuilder`. Immutable, and can be pickled."""

    __slots__ = ("_module",)

    def __init__(self, module: Module) -> None:
        self._module = module
        for array in module.weights.values():
            array.flags.writeable = False

    def __reduce__(self) -> tuple[type[Model], tuple[Module]]:
        return Model, (self._module,)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return _describe(self._module.declared_inputs, self._module)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return _describe(self._module.declared_outputs, self._module)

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
        return Model(tensors.with_outputs(self._module, names))

    @within_memory()
    @young_collections_only()
    def specialize(
        self, *, shapes: Mapping[str, Sequence[int]] | None = None, values: Mapping[str, Any] | None = None
    ) -> Model:
        """A model whose inputs have these `shapes` and no others, and that holds `values` in the place of those inputs.

        A value is an array, a number or a list, that its input's type can hold. What depended on them is settled now.
        """
        return Model(specializing.specialize(self._module, shapes, values))

    @within_memory()
    @young_collections_only()
    def with_state(self, pairs: Mapping[str, str]) -> Model:
        """A model in which each of these inputs, and the output that it maps to, are one variable tensor.

        It starts at zero, and a session keeps it from run to run. Its shape must be fixed, if need be by `specialize`.
        """
        return Model(specializing.with_states(self._module, pairs))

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
        return Session(self._module, backends, checked_options(threads, precision), shapes, hints)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a standard ONNX file, in QDQ form where the model is quantised.

        An unchanged ONNX model that has no such form is written as its own nodes again, with its weights inside.
        A name that ends as another format's does, such as `.tflite`, is refused.

        If anything fails, a file that was at `path` stays as it was.
        """
        from dunnock.api.contents import contents_of  # The onnx package costs 15 MB, so only its users import it.

        if not isinstance(path, str | os.PathLike):
            raise error(f"a model cannot be saved to a {type(path).__name__}", "give a path")
        _check_suffix(Path(path))
        write_atomically(Path(os.path.expanduser(path)), contents_of(self._module))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(info.name for info in end) for end in (self.inputs, self.outputs))
        return f"<dunnock.Model ({inputs}) -> ({outputs})>"


def module_of(model: Model, work: str | None = None) -> Module:
    """With `work`, an open graph is refused here, in that job's name."""
    if work is not None:
        model._module.check_is_whole(work)
    return model._module


def with_metadata(model: Model, entries: Mapping[str, str]) -> Model:
    """The same model, which a saved file describes with these entries too."""
    return Model(model._module.relabelled(metadata={**model._module.metadata, **entries}))


def check_has_weights(model: Model) -> None:
    model._module.check_has_weights()


def with_random_weights(model: Model) -> Model:
    """Accepts the random numbers in weights that no file gave, as timing can."""
    return Model(model._module.relabelled(unset_weights=frozenset()))


def states_of(model: Model) -> dict[str, Array]:
    """The file's variable tensors, with their first values."""
    return {name: first for name, first in model._module.states.items() if name != RUN_NUMBER}
