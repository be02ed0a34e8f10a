"""TFLite's own operators as nodes of our graph, and the table of rules that make them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from dunnock.formats.sizes import SizeWriter
from dunnock.ir.dims import Dim
from dunnock.ir.errors import DunnockError, error
from dunnock.ir.rules import Checker
from dunnock.ir.types import INT32, UINT8, Array, TensorType
from dunnock.ir.values import Composite, Constant, Op, Value, extents
from dunnock.ops.control import Branch, Loop, Result
from dunnock.ops.primitives.movement import narrow
from dunnock.ops.primitives.sources import Input

_ONE_EXTENT = TensorType(INT32, (1,))


@dataclass(frozen=True)
class Builtin(Op):
    """`options` go by the schema's names. With several `results` it gives a token, which `Result` reads."""

    name: str
    options: tuple[tuple[str, Any], ...]
    results: tuple[TensorType, ...]
    custom_options: bytes | None = None
    is_quantized: bool = False
    """Whether it takes its integers for the real numbers that they stand for."""
    pads_a_pool: bool = False
    """Whether its fill is never seen, so that the least integer will do for it."""

    def infer(self, check: Checker, *inputs: TensorType) -> TensorType:
        return self.results[0] if len(self.results) == 1 else TensorType(UINT8, (0,))

    def option(self, name: str) -> Any:
        return dict(self.options).get(name, 0)

    def with_options(self, **options: Any) -> Builtin:
        return replace(self, options=tuple((dict(self.options) | options).items()))


@dataclass(frozen=True, eq=False)
class Stored(Op):
    """A constant that is quantised in the file: as its type says, or in blocks along its rows."""

    data: Array
    type: TensorType
    name: str | None = None
    block_scales: Array | None = None
    __eq__, __hash__ = object.__eq__, object.__hash__

    def infer(self, check: Checker) -> TensorType:
        return self.type


def builtin(name: str, result: TensorType, *inputs: Value, **options: Any) -> Value:
    return Builtin(name, tuple(options.items()), (TensorType(result.dtype, result.shape),))(*inputs)


def results_of(op: Builtin, *inputs: Value) -> list[Value]:
    token = op(*inputs)
    return [Result(index, type)(token) for index, type in enumerate(op.results)]


def is_builtin(value: Value, *names: str) -> bool:
    return isinstance(value.op, Builtin) and value.op.name in names


def vector(numbers: Sequence[Dim]) -> Value:
    return extents(tuple(numbers), (len(numbers),), INT32)


def scalar(number: Dim) -> Value:
    return extents((number,), (), INT32)


def unwritable(reason: str, remedy: str = "save the model as ONNX, or export it without this node") -> DunnockError:
    return error(f"it cannot be saved as TFLite, {reason}", remedy)


class TfliteSizes(SizeWriter):
    """In int32, whose arithmetic LiteRT does while it plans its memory."""

    integer = INT32

    def _extent(self, value: Value, axis: int) -> Value:
        return narrow(builtin("SHAPE", TensorType(INT32, (value.rank,)), value, out_type=INT32), 0, axis, 1)

    def _truncated(self, x: Value) -> Value:
        return builtin("CAST", _ONE_EXTENT, x)

    def _floor_quotient(self, dividend: Value, divisor: Value, *, may_be_negative: bool) -> Value:
        return builtin("FLOOR_DIV", _ONE_EXTENT, dividend, divisor)


Writer: TypeAlias = Callable[..., Value | None]
"""Takes an operator, its node and the node's inputs. Gives None where a composite is to be decomposed."""
_WRITERS: dict[type[Op], Writer] = {}


def writes(*kinds: type[Op]) -> Callable[[Writer], Writer]:
    def register(writer: Writer) -> Writer:
        _WRITERS.update(dict.fromkeys(kinds, writer))
        return writer

    return register


def has_writer(op: Op) -> bool:
    return type(op) in _WRITERS


def write(node: Value) -> Value | None:
    """The rule that leaves only what a file can hold."""
    op = node.op
    if isinstance(op, Builtin | Stored | Constant | Input | Branch | Loop | Result):
        return None
    if has_writer(op) and (written := _WRITERS[type(op)](op, node, *node.inputs)) is not None:
        return written
    if isinstance(op, Composite):
        return op.decompose(*node.inputs)
    raise unwritable("which has no such operator")
