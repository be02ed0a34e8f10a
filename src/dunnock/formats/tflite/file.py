"""The contents of a TFLite file as plain data. Every index in it has been checked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from dunnock.formats.names import distinct_names
from dunnock.ir.errors import Origin, error, quoted
from dunnock.ir.types import Array, DType, Quantization

ABSENT = -1
"""In the place of a tensor's index, for an optional input that is left out."""
NEWER_OPTION = "a field of a newer schema"
METADATA_RECORD = "TFLITE_METADATA"


@dataclass(frozen=True, eq=False, kw_only=True)
class Tensor:
    name: str
    """Made distinct within the file. `stored_name` is as written."""
    stored_name: str
    dtype: DType
    shape: tuple[int, ...]
    shape_signature: tuple[int, ...]
    quantization: Quantization | None = None
    data: Array | None = None
    is_variable: bool = False
    is_int4: bool = False
    """Whether the file packs two numbers of `data` to a byte."""
    opaque: tuple[int, bytes] | None = None
    """The code and the buffer of a type that is not supported, which is enough to write it again."""
    lacking: str | None = None
    """What it needs that is not supported. Its type and data then mean nothing."""
    block_size: int = 0
    """Set where each block of so many numbers in a row has a scale of its own."""
    block_scales: Array | None = None


@dataclass(frozen=True, kw_only=True)
class Operator:
    name: str
    is_custom: bool = False
    version: int = 1
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...] = ()
    options_table: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """By the schema's field names."""
    stated_options: frozenset[str] = frozenset()
    """Those that differ from their defaults."""
    custom_options: bytes = b""

    @property
    def subgraphs(self) -> list[int]:
        return [index for name, index in self.options.items() if name.endswith("subgraph_index")]


@dataclass(frozen=True, kw_only=True)
class Subgraph:
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str = ""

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
    records: dict[str, bytes] = field(default_factory=dict)
    """The buffers of metadata, by name. Nothing in them has been checked."""
    archive: bytes = b""
    """The zip archive after the model, which holds the files that its metadata names."""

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
        return [self.subgraphs[index] for index in self.reachable_indices(start)]

    def reachable_indices(self, *starts: int) -> list[int]:
        """These subgraphs, and all that they may call."""
        found = list(dict.fromkeys(starts))
        for index in found:
            called = (inner for operator in self.subgraphs[index].operators for inner in operator.subgraphs)
            found.extend(inner for inner in dict.fromkeys(called) if inner not in found)
        return found


@dataclass(frozen=True)
class Source:
    """Where a module came from. A saved file takes from it whatever the module still agrees with."""

    file: File
    entry: Entry
