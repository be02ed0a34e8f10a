"""A node of the file, as a converter sees it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto

from dunnock.formats.onnx.partial_evaluation import PartialEvaluator
from dunnock.formats.onnx.tensors import TensorReader
from dunnock.formats.onnx.wiring import origin_of
from dunnock.ir.dims import Dim
from dunnock.ir.errors import DunnockError, error, quoted
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import NUMERIC, check_kind, invalid, normalize_axis
from dunnock.ir.types import Array
from dunnock.ir.values import Value, extents
from dunnock.ops.data_sizes import DataSizes, Integer
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.tracing import Tracer
from dunnock.passes.staging import Item

_FIELDS: dict[int, str] = {
    AttributeProto.INT: "i",
    AttributeProto.INTS: "ints",
    AttributeProto.FLOAT: "f",
    AttributeProto.FLOATS: "floats",
    AttributeProto.STRING: "s",
    AttributeProto.STRINGS: "strings",
    AttributeProto.TENSOR: "t",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.GRAPH: "g",
    AttributeProto.TYPE_PROTO: "tp",
}
_TRUE_ONLY_AT_ONE = ("keepdims", "noop_with_empty_axes", "largest", "periodic", "interleaved")
"""The standard defines only 0 and 1, and this is how ONNX Runtime reads any other number."""


def _no_graphs(attribute: str, arguments: Sequence[Item], turn: int) -> list[Item]:
    raise unsupported(f"a {attribute} here")


@dataclass(frozen=True)
class Progress:
    """How far a loop has come, so that an import that is resumed does not go through the earlier turns again."""

    turn: int
    condition: Item
    carried: tuple[Item, ...]
    scanned: tuple[tuple[Item, ...], ...] = ()


@dataclass(frozen=True)
class Tracing:
    """What a node needs to keep its subgraphs in the graph."""

    tracer: Tracer
    outer: Sequence[Value]
    """The values around them that they read."""
    call: Callable[[str, Sequence[Item]], tuple[list[Value], DataSizes]]
    """Converts one for all runs at once. Raises `Untraceable` where that cannot be."""


class Untraceable(Exception):
    """A subgraph has a fault, a question or a result that is no tensor, so it must wait until it is known to run."""


@dataclass(frozen=True)
class Context:
    """What a node's conversion may use of the import around it."""

    evaluator: PartialEvaluator
    tensors: TensorReader
    call: Callable[[str, Sequence[Item], int], list[Item]] = _no_graphs
    claim: Callable[[Sequence[Item]], None] = lambda _: None
    """Marks new values as this node's, for errors."""
    run_number: Value | None = None
    place: tuple[Hashable, ...] = ()
    progress: Progress | None = None
    advance: Callable[[Progress], None] = lambda _: None
    sizes: DataSizes | None = None
    tracing: Tracing | None = None
    """None where an earlier stage has found that the node's subgraphs cannot stay in the graph."""


class Node:
    """Notes which inputs and attributes are read, so that one a converter does not know is never passed over.

    An attribute that is read with no default is required.
    """

    def __init__(self, proto: NodeProto, inputs: Sequence[Item], opset: int, context: Context) -> None:
        self.proto = proto
        self.operator: str = proto.op_type
        self.output_names: list[str] = list(proto.output)
        self.opset = opset
        self._inputs = inputs
        self._context = context
        self._known = context.evaluator
        self.sizes = (context.sizes or DataSizes(self._known)).at(origin_of(proto))
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self._unread_attributes = set(self._attributes)
        self._unread_inputs = {index for index, value in enumerate(inputs) if value is not None}

    def inner(self, proto: NodeProto, inputs: Sequence[Item], opset: int) -> Node:
        """Another operator's node, converted as a part of this one."""
        return Node(proto, inputs, opset, self._context)

    def refuse_inputs(self, **indices: int) -> None:
        for name, index in indices.items():
            if self.optional(index) is not None:
                raise unsupported(f"its input {name}")

    def refuse_flags(self, *names: str) -> None:
        for name in names:
            if number := self.integer(name, 0):
                raise unsupported(f"{name}={number}")

    def check_all_read(self) -> None:
        if self._unread_attributes:
            raise error(
                f"its attribute {quoted(sorted(self._unread_attributes, key=str))} is unknown in opset {self.opset}",
                "remove the attribute, or export the model again",
            )
        if self._unread_inputs:
            raise invalid(f"it has {len(self._inputs)} inputs, more than it takes in opset {self.opset}")

    # Inputs as tensors.

    def item(self, index: int) -> Item:
        """An input that may be a sequence. None where it is left out, or is an optional that holds nothing."""
        self._unread_inputs.discard(index)
        return self._inputs[index] if index < len(self._inputs) else None

    def items(self, start: int) -> list[Item]:
        return [self.item(index) for index in range(start, len(self._inputs))]

    def optional(self, index: int) -> Value | None:
        if isinstance(item := self.item(index), tuple):
            raise invalid(f"its input {index} must be a tensor, but is a sequence")
        return item

    def input(self, index: int = 0, *, min_rank: int = 0) -> Value:
        value = self.optional(index)
        if value is None:
            raise invalid(f"its input {index} is required, but missing")
        if value.rank < min_rank:
            raise invalid(f"its input {index} must have at least {min_rank} axes, but is {value.type}")
        return value

    def floating(self, index: int = 0, *, min_rank: int = 0) -> Value:
        value = self.input(index, min_rank=min_rank)
        check_kind("f", input=value.type)
        return value

    def all_inputs(self) -> list[Value]:
        return [self.input(index) for index in range(max(len(self._inputs), 1))]

    # Values that shape the graph. A size may be left to a run. For any other, the import waits for one.

    def constant_data(self, value: Value) -> Array | None:
        """The elements of `value`, if they follow from the weights alone."""
        data = self._known(value)
        return None if data is None or data.dtype == object else data

    def exactly(self, value: Value) -> Array:
        """Numbers. Each set of them gets a graph of its own."""
        data = self._known(value)
        if data is not None and data.dtype == object:
            value = extents(tuple(data.flat), data.shape, value.dtype)
        value = self.sizes.defined(value)
        if (data := self.constant_data(value)) is None:
            self._context.claim([value])
            self._known.ask(value, origin_of(self.proto))
        return data

    def pin(self, extent: Dim) -> int:
        return extent if isinstance(extent, int) else int(self.exactly(extents((extent,), ())))

    def known(self, index: int, role: str, kinds: str = NUMERIC) -> list[Any]:
        """Numbers, or expressions over the sizes. Integers that only a run can tell must not be negative."""
        value = self.input(index)
        check_kind(kinds, **{f"its {role}": value.type})
        if value.dtype.kind in "iu":
            return list(map(self.sizes.size, self.signed(index, role)))
        data = self._known(value)
        return list((self.exactly(value) if data is None else data).ravel().tolist())

    def signed(self, index: int, role: str) -> list[Integer]:
        """Integers of either sign. Those that only a run can tell are scalar values."""
        value = self.input(index)
        check_kind("iu", **{f"its {role}": value.type})
        return self.sizes.integers(reshape(value, list(map(self.pin, value.shape))))

    def fixed(self, index: int, role: str, kinds: str = NUMERIC) -> list[Any]:
        check_kind(kinds, **{f"its {role}": self.input(index).type})
        return list(self.exactly(self.input(index)).ravel().tolist())

    def scalar(self, index: int, role: str, kinds: str = NUMERIC, *, fixed: bool = False) -> Any:
        elements = (self.fixed if fixed else self.known)(index, role, kinds)
        if len(elements) != 1:
            raise invalid(f"its {role} must be one number, but is {self.input(index).type}")
        return elements[0]

    def size(self, index: int, role: str, bound: Dim) -> Dim:
        """One integer that is an error above `bound`."""
        check_kind("i", **{f"its {role}": self.input(index).type})
        numbers = self.signed(index, role)
        if len(numbers) != 1:
            raise invalid(f"its {role} must be one number, but is {self.input(index).type}")
        return self.sizes.size(numbers[0], bound)

    def extents(self, index: int, role: str) -> list[Dim]:
        return self.known(index, role, "iu")

    def fixed_integers(self, index: int, role: str) -> tuple[int, ...]:
        """Empty where the input is left out."""
        return () if self.optional(index) is None else tuple(self.fixed(index, role, "iu"))

    def axes(self, index: int, *, input_since: int) -> tuple[int, ...]:
        """The axes, which were an attribute in early opsets."""
        return self.fixed_integers(index, "axes") if self.opset >= input_since else self.integers("axes", ())

    # Attributes.

    def has(self, name: str) -> bool:
        return name in self._attributes

    def ignore(self, *names: str) -> None:
        """For attributes that cannot change the result."""
        self._unread_attributes.difference_update(names)

    def accept(self, name: str, kind: int) -> None:
        """For an optional attribute that is passed on as it is."""
        self._attribute(name, kind, ())

    def _attribute(self, name: str, kind: int, default: Any) -> Any:
        self._unread_attributes.discard(name)
        if name not in self._attributes:
            if default is None:
                raise invalid(f"its attribute {name!r} is required, but missing")
            return default
        attribute = self._attributes[name]
        if attribute.ref_attr_name:
            raise invalid(f"its attribute {name!r} refers to {attribute.ref_attr_name!r}, but it is in no function")
        if attribute.type != kind:
            expected, actual = (AttributeProto.AttributeType.Name(code).lower() for code in (kind, attribute.type))
            raise invalid(f"its attribute {name!r} must be of type {expected}, but is of type {actual}")
        return getattr(attribute, _FIELDS[kind])

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._attribute(name, AttributeProto.INT, default))

    def positive(self, name: str, default: int | None = None) -> int:
        number = self.integer(name, default)
        if number < 1:
            raise invalid(f"its {name} must be at least 1, but is {number}")
        return number

    def flag(self, name: str, default: bool = False) -> bool:
        number = self.integer(name, default)
        return number == 1 if name in _TRUE_ONLY_AT_ONE else bool(number)

    def axis(self, rank: int, default: int | None = None) -> int:
        return normalize_axis(self.integer("axis", default), rank)

    def integers(self, name: str, default: Sequence[int] | None = None) -> tuple[int, ...]:
        return tuple(self._attribute(name, AttributeProto.INTS, default))

    def number(self, name: str, default: float | None = None) -> float:
        return float(self._attribute(name, AttributeProto.FLOAT, default))

    def numbers(self, name: str) -> tuple[float, ...]:
        return tuple(self._attribute(name, AttributeProto.FLOATS, None))

    def text(self, name: str, default: str | None = None) -> str:
        encoded: bytes = self._attribute(name, AttributeProto.STRING, None if default is None else default.encode())
        return encoded.decode(errors="replace")

    def choice(self, name: str, options: Collection[str]) -> str:
        """The first option is the default."""
        default = next(iter(options))
        chosen = self.text(name, default) or default
        if chosen not in options:
            raise unsupported(f"{name}={chosen!r}", f"export the model with one of {quoted(options)}")
        return chosen

    def tensor(self, name: str) -> Array:
        stored: TensorProto = self._attribute(name, AttributeProto.TENSOR, None)
        return self._context.tensors(stored, stored.name or self.output_names[0])

    def sparse_tensor(self, name: str) -> Array:
        return self._context.tensors.sparse(
            self._attribute(name, AttributeProto.SPARSE_TENSOR, None), self.output_names[0]
        )

    def texts(self, name: str, default: Sequence[str] | None = None) -> tuple[str, ...]:
        encoded = self._attribute(name, AttributeProto.STRINGS, default)
        return tuple(text if isinstance(text, str) else text.decode(errors="replace") for text in encoded)

    def graph(self, name: str) -> GraphProto:
        found: GraphProto = self._attribute(name, AttributeProto.GRAPH, None)
        return found

    def call(self, attribute: str, arguments: Sequence[Item], turn: int = 0) -> list[Item]:
        """Convert a branch or a body. Each call that one node makes needs a `turn` of its own."""
        self.graph(attribute)
        return self._context.call(attribute, arguments, turn)

    def traced(self, build: Callable[[Tracing], list[Value]]) -> list[Value] | None:
        """What `build` makes of its subgraphs, unless they cannot stay in the graph. Their faults wait for a run."""
        if self._context.tracing is None:
            return None
        try:
            return build(self._context.tracing)
        except (Untraceable, DunnockError):
            return None

    @property
    def progress(self) -> Progress | None:
        return self._context.progress

    def advance(self, progress: Progress) -> None:
        """Nothing else that the calls so far have made will be read again."""
        self._context.advance(progress)

    # Randomness.

    def run_number(self) -> Value:
        """A uint64 scalar that grows by one with each run."""
        assert self._context.run_number is not None
        return self._context.run_number

    def salt(self) -> int:
        """63 bits that differ from node to node, from turn to turn of a loop, and from load to load."""
        return hash(self._context.place) % 2**63
