"""The contents of a TFLite file as plain data. Every index in it has been checked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dunnock.formats.names import distinct_names
from dunnock.ir.errors import Origin, error, quoted
from dunnock.ir.types import Array, DType, Quantization

ABSENT = -1
"""In the place of a tensor's index, for an optional input that is left out."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Tensor:
    name: str
    """Made distinct within the file. `stored_name` is as written."""
    stored_name: str
    dtype: DType
    shape: tuple[int, ...]
    shape_signature: tuple[int, ...]
    quantization: Quantization | None
    data: Array | None
    is_variable: bool
    lacking: str | None
    """What it needs that is not supported. Its type and data then mean nothing."""
    block_size: int = 0
    """Set where each block of so many numbers in a row has a scale of its own."""
    block_scales: Array | None = None


@dataclass(frozen=True, kw_only=True)
class Operator:
    name: str
    is_custom: bool
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options: dict[str, Any]
    """By the schema's field names."""
    stated_options: frozenset[str]
    """Those that differ from their defaults."""
    custom_options: bytes

    @property
    def subgraphs(self) -> list[int]:
        return [index for name, index in self.options.items() if name.endswith("subgraph_index")]


@dataclass(frozen=True, kw_only=True)
class Subgraph:
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def origin(self, place: int) -> Origin:
        """Operators have no names, so each goes by that of its first result."""
        operator = self.operators[place]
        return Origin(self.tensors[operator.outputs[0]].name if operator.outputs else f"#{place}", operator.name)


@dataclass(frozen=True)
class Entry:
    """A way into the model: a subgraph, and the caller's names for the tensors at its ends."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass(frozen=True)
class File:
    subgraphs: tuple[Subgraph, ...]
    signatures: dict[str, Entry]
    description: str
    metadata: bytes | None
    """The buffer named TFLITE_METADATA. Nothing in it has been checked."""

    def entry(self, signature: str | None) -> Entry:
        if signature is None:
            main = self.subgraphs[0]
            taken = (tensor.name for subgraph in self.subgraphs for tensor in subgraph.tensors)
            names = distinct_names([main.tensors[index].name for index in main.outputs], taken)
            return Entry(0, {main.tensors[index].name: index for index in main.inputs}, dict(zip(names, main.outputs)))
        if not isinstance(signature, str) or signature not in self.signatures:
            remedy = (
                f"choose one of {quoted(self.signatures)}" if self.signatures else "leave it out: the file has none"
            )
            raise error(f"the model has no signature {signature!r}", remedy)
        return self.signatures[signature]

    def reachable(self, start: int) -> list[Subgraph]:
        """A subgraph, and all that it may call."""
        found = [start]
        for index in found:
            called = (inner for operator in self.subgraphs[index].operators for inner in operator.subgraphs)
            found.extend(inner for inner in dict.fromkeys(called) if inner not in found)
        return [self.subgraphs[index] for index in found]
