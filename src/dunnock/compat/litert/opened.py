"""A TFLite file as the interpreter needs it. One that the cache knows is not parsed."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from dunnock.api.model import Model, changed, module_of, recipe_of
from dunnock.api.model_files import ModelFiles
from dunnock.backends.cache import Cache
from dunnock.formats.tflite.file import Entry, File
from dunnock.ir.dims import Shape, Sizes
from dunnock.ir.errors import DunnockError
from dunnock.ir.types import Array
from dunnock.runtime.binding import Requirements, Signature
from dunnock.runtime.recipe import Recipe, Remembered

if TYPE_CHECKING:
    from dunnock.ir.module import Module


class Contents(NamedTuple):
    """`file` has neither operators nor data. The others name tensors by subgraph and index."""

    file: File
    constants: frozenset[tuple[int, int]]
    variables: dict[tuple[int, int], str]
    computed: list[list[int]]
    """For each subgraph, the tensors that its operators write."""


class Interface(NamedTuple):
    signature: Signature
    requirements: Requirements
    output_shapes: dict[str, Shape]
    states: dict[str, Array]

    def sizes(self, shapes: dict[str, tuple[int, ...]]) -> Sizes | None:
        try:
            return self.requirements.check(self.signature.declared_sizes(shapes))
        except DunnockError:
            return None


def _contents(file: File) -> Contents:
    from dunnock.formats.tflite.tensors import RESOURCE
    from dunnock.formats.tflite.variables import Variables

    names = Variables(file).of_tensors
    tensors = {(number, at): x for number, each in enumerate(file.subgraphs) for at, x in enumerate(each.tensors)}
    bare = (
        replace(
            each, operators=(), tensors=tuple(replace(tensor, data=None, block_scales=None) for tensor in each.tensors)
        )
        for each in file.subgraphs
    )
    return Contents(
        replace(file, subgraphs=tuple(bare), records={}, archive=b""),
        frozenset(place for place, tensor in tensors.items() if tensor.data is not None),
        {place: names[tensor] for place, tensor in tensors.items() if tensor in names},
        [
            [at for operator in each.operators for at in operator.outputs if each.tensors[at].dtype != RESOURCE]
            for each in file.subgraphs
        ],
    )


def _interface(model: Model) -> Interface:
    from dunnock.runtime.module_inputs import input_requirements, signature_of

    module = module_of(model)
    shapes = {name: value.shape for name, value in module.graph.outputs.items()}
    return Interface(signature_of(module), input_requirements(module.known_graph), shapes, module.states)


class OpenedFile:
    def __init__(self, cache: Cache, found: str | bytes) -> None:
        self._files = ModelFiles(cache, found)
        self._found = found
        self._parsed: File | None = None
        self.contents = Remembered(self._files, "litert").recalled("contents", lambda: _contents(self.parsed()))
        self._found = b""

    def parsed(self) -> File:
        if self._parsed is None:
            from dunnock.api.reading import tflite_source
            from dunnock.formats.tflite.reader import parse

            self._parsed = parse(tflite_source(self._found, self._files))
        return self._parsed

    def release(self) -> None:
        if self._files.is_kept:
            self._parsed = None

    def model_for(self, entry: Entry, shapes: dict[str, tuple[int, ...]]) -> tuple[Model, Interface]:
        """Its states are inputs and outputs. It takes all the sizes that the file leaves free, if `shapes` are such."""

        def read() -> Module:
            from dunnock.formats.tflite.importing import module_for

            return module_for(self.parsed(), entry)

        # The usual entry shares its compiled program with `load`.
        is_usual = repr(entry) == repr(self.contents.file.entry(None))
        model = Model(Recipe(read, self._files, "load None" if is_usual else repr(entry)))
        if (interface := recipe_of(model).recalled("litert", lambda: _interface(model))).sizes(shapes) is None:
            model = changed(model, "specializing.resized", shapes)
            interface = recipe_of(model).recalled("litert", lambda: _interface(model))
        if interface.states:
            return Model(recipe_of(model).then("stateless", lambda module: replace(module, states={}))), interface
        return model, interface
