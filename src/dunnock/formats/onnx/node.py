"""A node of the file, as a converter sees it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from onnx import AttributeProto, NodeProto, TensorProto

from dunnock.formats.onnx.tensors import TensorReader
from dunnock.formats.problems import unsupported
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.errors import error, quoted
from dunnock.ir.graph import Value
from dunnock.ir.types import Array
from dunnock.ops.base import NUMERIC, check_kind, invalid, normalize_axis
from dunnock.ops.known import KnownValues

_FIELDS: dict[int, str] = {
    AttributeProto.INT: "i",
    AttributeProto.INTS: "ints",
    AttributeProto.FLOAT: "f",
    AttributeProto.FLOATS: "floats",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
}


class Node:
    """Notes which inputs and attributes are read, so that one a converter does not know is never passed over.

    An attribute that is read with no default is required.
    """

    def __init__(
        self, proto: NodeProto, inputs: Sequence[Value | None], opset: int, known: KnownValues, tensors: TensorReader
    ) -> None:
        self.proto = proto
        self.operator: str = proto.op_type
        self.output_names: list[str] = list(proto.output)
        self.opset = opset
        self._inputs = inputs
        self._known = known
        self._tensors = tensors
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self._unread_attributes = set(self._attributes)
        self._unread_inputs = {index for index, value in enumerate(inputs) if value is not None}

    def inner(self, proto: NodeProto, inputs: Sequence[Value | None], opset: int) -> Node:
        """A node of the function that defines this one."""
        return Node(proto, inputs, opset, self._known, self._tensors)

    def check_all_read(self) -> None:
        if self._unread_attributes:
            raise error(
                f"its attribute {quoted(sorted(self._unread_attributes, key=str))} is unknown in opset {self.opset}",
                "remove the attribute, or export the model again",
            )
        if self._unread_inputs:
            raise invalid(f"it has {len(self._inputs)} inputs, more than it takes in opset {self.opset}")

    # Inputs as tensors.

    def optional(self, index: int) -> Value | None:
        self._unread_inputs.discard(index)
        return self._inputs[index] if index < len(self._inputs) else None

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

    # Inputs that must be known before a run.

    def constant_data(self, value: Value) -> Array | None:
        """The elements of `value`, if they follow from the weights alone."""
        data = self._known(value)
        return None if data is None or data.dtype == object else data

    def known(self, index: int, role: str, kinds: str = NUMERIC) -> list[Any]:
        """The elements of an input: numbers, or expressions over the input shapes."""
        value = self.input(index)
        check_kind(kinds, **{f"its {role}": value.type})
        data = self._known(value)
        if data is None:
            raise error(
                f"its {role} must be known before a run, but cannot be worked out from the weights and input shapes",
                f"export the model with the {role} as a constant, not computed from the values of an input",
            )
        return list(data.ravel().tolist())

    def fixed(self, index: int, role: str, kinds: str = NUMERIC) -> list[Any]:
        """The elements of an input, which may not even follow the input shapes."""
        elements = self.known(index, role, kinds)
        if not dims.is_static(elements):
            raise error(
                f"its {role} must be fixed, but follows the input shapes: {elements}",
                "export the model with fixed input shapes",
            )
        return elements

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
        return self._tensors(stored, stored.name or self.output_names[0])
