"""A node of the file, as a converter sees it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto

from dunnock.formats.onnx.partial_evaluation import PartialEvaluator
from dunnock.formats.onnx.tensors import TensorReader
from dunnock.ir.dims import Dim
from dunnock.ir.errors import error, quoted
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import NUMERIC, check_kind, invalid, normalize_axis
from dunnock.ir.types import Array
from dunnock.ir.values import Value, extents
from dunnock.ops.primitives.movement import narrow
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

    # Values that shape the graph. Where one is not known yet, the import stops, and resumes once a run has found it.

    def constant_data(self, value: Value) -> Array | None:
        """The elements of `value`, if they follow from the weights alone."""
        data = self._known(value)
        return None if data is None or data.dtype == object else data

    def elements(self, value: Value) -> Array:
        """Numbers, or for integers, expressions over the sizes. New values of those then need no new graph."""
        if (data := self._known(value)) is None:
            self._ask(value, is_size=True)
        return data

    def exactly(self, value: Value) -> Array:
        """Numbers. Each set of them gets a graph of its own."""
        if (data := self._known(value)) is None:
            self._ask(value, is_size=False)
        if data.dtype == object:
            return self._exact_sizes(extents(tuple(data.flat), data.shape, value.dtype))
        return data

    def _exact_sizes(self, sizes: Value) -> Array:
        if (data := self.constant_data(sizes)) is None:
            self._ask(sizes, is_size=False)
        return data

    def pin(self, extent: Dim) -> int:
        return int(self.exactly(extents((extent,), ())))

    def truncate(self, count: Value, *padded: tuple[Value, int]) -> list[Value]:
        """For results whose size depends on values: the first `count` positions of each tensor, along its axis."""
        self._context.claim([tensor for tensor, _ in padded])
        self._known.waiting.update(tensor for tensor, _ in padded)
        size = self.elements(count).item()
        return [narrow(tensor, axis, 0, size) for tensor, axis in padded]

    def _ask(self, value: Value, *, is_size: bool) -> NoReturn:
        self._context.claim([value])
        self._known.ask(value, is_size=is_size)

    def known(self, index: int, role: str, kinds: str = NUMERIC) -> list[Any]:
        check_kind(kinds, **{f"its {role}": self.input(index).type})
        return list(self.elements(self.input(index)).ravel().tolist())

    def fixed(self, index: int, role: str, kinds: str = NUMERIC) -> list[Any]:
        check_kind(kinds, **{f"its {role}": self.input(index).type})
        return list(self.exactly(self.input(index)).ravel().tolist())

    def scalar(self, index: int, role: str, kinds: str = NUMERIC, *, fixed: bool = False) -> Any:
        elements = (self.fixed if fixed else self.known)(index, role, kinds)
        if len(elements) != 1:
            raise invalid(f"its {role} must be one number, but is {self.input(index).type}")
        return elements[0]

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
        return bool(self.integer(name, default))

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
