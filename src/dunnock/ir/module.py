"""What reading a model file gives, whatever its format."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeAlias

from dunnock.ir.dims import Shape
from dunnock.ir.errors import DunnockError, Problem, error, quoted
from dunnock.ir.graph import Graph
from dunnock.ir.info import Keys
from dunnock.ir.metadata import without_output_entries
from dunnock.ir.types import Array, DType, Quantization
from dunnock.ir.values import Value

Importer: TypeAlias = "Callable[[Module, Mapping[str, Shape], Mapping[str, Array | None]], Module]"
"""Imports a module's file again, with these shapes for its inputs, and with these values in the place of others."""


@dataclass(frozen=True)
class Declared:
    """An input or an output. What a file leaves open is None."""

    dtype: DType | None
    shape: Shape | None
    is_sequence: bool = False
    is_optional: bool = False
    quantization: Quantization | None = None


@dataclass(frozen=True, eq=False)
class OpenGraph(Graph):
    """The graph of a model in which a value decides a rank, an axis or a sequence. Asking for its nodes raises."""

    declared_inputs: dict[str, Declared]
    declared_outputs: dict[str, Declared]
    tensor_names: list[str]
    certain: Graph
    """The part that every run computes."""
    obstacle: Problem
    """What it takes from the inputs to build the rest."""

    def refusal(self, work: str = "this") -> DunnockError:
        cause = f"{work} needs the model's whole graph, but that depends on its inputs: {self.obstacle.cause}"
        return DunnockError(replace(self.obstacle, cause=cause))

    if not TYPE_CHECKING:  # It would hide every misspelt attribute from mypy.

        def __getattr__(self, name: str) -> object:
            if name in ("nodes", "inputs", "outputs", "updates", "after"):
                raise self.refusal()
            raise AttributeError(name)


@dataclass(frozen=True)
class Passthrough:
    """An ONNX file less its weights. `arrays` are those, and are shared with the model."""

    skeleton: bytes
    arrays: tuple[Array, ...]
    is_edited: bool = False
    """Whether its inputs, outputs or states were changed after it was read."""
    fixed_inputs: frozenset[str] = frozenset()
    """The initializers that were inputs until they were specialised. They are no weights, so nothing trains them."""


@dataclass(frozen=True)
class Description:
    """What a file says besides its graph. It outlasts any change."""

    skeleton: bytes = b""
    """An ONNX file less its weights, kept for its doc strings, versions and denotations."""
    tflite: object = None
    """The `Source` of a TFLite model, kept for its signatures, metadata and operators."""
    holds_for_outputs: bool = True
    """False after a new head, whose output may have the old one's name."""


@dataclass(frozen=True)
class Module:
    """`weights` and `operator_counts` use the file's own names. The graph's inputs and outputs include the states."""

    graph: Graph
    weights: dict[str, Array]
    operator_counts: dict[str, int]
    states: dict[str, Array] = field(default_factory=dict)
    """Tensors kept between runs, with their first values. Each is an input, and an output of the same name and type."""
    default_sizes: dict[str, int] = field(default_factory=dict)
    """For those named dimensions to which the file gives a size."""
    metadata: dict[str, str] = field(default_factory=dict)
    description: Description = Description()
    shows_default_sizes: bool = False
    """Whether users are told the shapes at those sizes, as the file states them."""
    unset_weights: frozenset[str] = frozenset()
    """Those that no file gave. They hold random numbers, which serve training and timing but give no answer."""
    frozen_weights: frozenset[str] = frozenset()
    """Those that the file marks as not to be trained."""
    output_keys: dict[str, Keys] = field(default_factory=dict)
    """For the outputs that are matrices in the graph, and that the file wants as a dict for each row."""
    original: Passthrough | None = field(default=None, init=False)
    """No argument, so that `dataclasses.replace` drops it: a changed model must never be saved as the file it was."""
    importer: Importer | None = field(default=None, init=False)
    """Dropped likewise. A module without one is specialised within its graph."""
    _tensors: dict[str, Value] | None = field(default=None, init=False)

    def as_read(
        self, tensors: dict[str, Value] | None, original: Passthrough | None = None, importer: Importer | None = None
    ) -> Module:
        """With what holds only as long as the graph is the file's own."""
        return self.relabelled(_tensors=tensors, original=original, importer=importer)

    def relabelled(self, **fields: object) -> Module:
        """Like `dataclasses.replace`, for a change that leaves the graph the file's own."""
        other = copy.copy(self)
        vars(other).update(fields)
        return other

    @property
    def is_whole(self) -> bool:
        return not isinstance(self.graph, OpenGraph)

    @property
    def known_graph(self) -> Graph:
        """The whole graph, or of an open one, the part that every run computes."""
        return self.graph.certain if isinstance(self.graph, OpenGraph) else self.graph

    def check_is_whole(self, work: str) -> None:
        if isinstance(self.graph, OpenGraph):
            raise self.graph.refusal(work)

    def without_output_descriptions(self) -> Module:
        """For a model that is about to be given a new head."""
        shapes = [end.shape for end in self.declared_outputs.values()]
        return self.relabelled(
            metadata=without_output_entries(self.metadata, shapes),
            description=replace(self.description, holds_for_outputs=False),
            output_keys={},
        )

    def check_has_weights(self) -> None:
        if unset := [name for name in self.weights if name in self.unset_weights]:
            raise error(
                f"the model was given no weights, so {quoted(unset[:3])}{' and more' * (len(unset) > 3)} are random",
                "load it with weights='model.bin' (--weights model.bin), train it first, "
                "or ask for random ones with weights='random' (--weights random)",
            )

    @property
    def tensors(self) -> dict[str, Value]:
        """What the nodes compute, in order, by the file's names. Where there are none, by the nodes' own."""
        if self._tensors is not None:
            return self._tensors
        return {node.origin.name: node for node in self.graph.nodes if node.origin and node.inputs} | self.outputs

    @property
    def tensor_names(self) -> list[str]:
        computed = self.graph.tensor_names if isinstance(self.graph, OpenGraph) else self.tensors
        return list(dict.fromkeys([*computed, *self.declared_outputs]))

    @property
    def declared_inputs(self) -> dict[str, Declared]:
        return self.graph.declared_inputs if isinstance(self.graph, OpenGraph) else _declared(self.inputs)

    @property
    def declared_outputs(self) -> dict[str, Declared]:
        return self.graph.declared_outputs if isinstance(self.graph, OpenGraph) else _declared(self.outputs)

    @property
    def inputs(self) -> dict[str, Value]:
        return {name: value for name, value in self.graph.inputs.items() if name not in self.states}

    @property
    def outputs(self) -> dict[str, Value]:
        return {name: value for name, value in self.graph.outputs.items() if name not in self.states}


def _declared(ends: Mapping[str, Value]) -> dict[str, Declared]:
    return {name: Declared(x.dtype, x.shape, quantization=x.type.quantization) for name, x in ends.items()}
