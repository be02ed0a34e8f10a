"""What reading a model file gives, whatever its format."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from dunnock.ir.errors import error, quoted
from dunnock.ir.graph import Graph
from dunnock.ir.metadata import without_output_entries
from dunnock.ir.types import Array
from dunnock.ir.values import Value


@dataclass(frozen=True)
class Passthrough:
    """An ONNX file less its weights. `arrays` are those, and are shared with the model."""

    skeleton: bytes
    arrays: tuple[Array, ...]


@dataclass(frozen=True)
class Description:
    """An ONNX file less its weights, kept for its doc strings, versions and denotations. They outlast any change."""

    skeleton: bytes = b""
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
    original: Passthrough | None = field(default=None, init=False)
    """No argument, so that `dataclasses.replace` drops it: a changed model must never be saved as the file it was."""

    _tensors: dict[str, Value] | None = field(default=None, init=False)

    def as_read(self, tensors: dict[str, Value] | None, original: Passthrough | None = None) -> Module:
        """With what holds only as long as the graph is the file's own."""
        copy = replace(self)
        object.__setattr__(copy, "original", original)
        object.__setattr__(copy, "_tensors", tensors)
        return copy

    def without_output_descriptions(self) -> Module:
        """For a model that is about to be given a new head."""
        return replace(
            self,
            metadata=without_output_entries(self.metadata, [value.shape for value in self.outputs.values()]),
            description=replace(self.description, holds_for_outputs=False),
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
    def inputs(self) -> dict[str, Value]:
        return {name: value for name, value in self.graph.inputs.items() if name not in self.states}

    @property
    def outputs(self) -> dict[str, Value]:
        return {name: value for name, value in self.graph.outputs.items() if name not in self.states}
