"""ONNX's own operators as nodes of our graph, and the table of rules that make them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from dunnock.ir.dims import Dim
from dunnock.ir.errors import error
from dunnock.ir.graph import Graph
from dunnock.ir.rules import Checker
from dunnock.ir.types import INT32, INT64, Array, DType, TensorType
from dunnock.ir.values import Composite, Constant, Op, Value, extents
from dunnock.ops.primitives.sources import Input


@dataclass(frozen=True)
class Standard(Op):
    """An ONNX node, as its first output. An attribute that is a dtype stands for ONNX's code for it."""

    operator: str
    attributes: tuple[tuple[str, Any], ...]
    result: TensorType
    outputs: int = 1
    salt: int = 0
    """Keeps random nodes that are otherwise equal from being merged."""

    def infer(self, check: Checker, *inputs: TensorType) -> TensorType:
        return self.result


@dataclass(frozen=True)
class LaterOutput(Op):
    """Another output of the `Standard` node that is its input."""

    index: int
    result: TensorType

    def infer(self, check: Checker, node: TensorType) -> TensorType:
        return self.result


@dataclass(frozen=True)
class Subgraph:
    """An attribute. Its last `captured` inputs are its node's last, which it reads by name and neither declares."""

    graph: Graph
    captured: int = 0


@dataclass(frozen=True, eq=False)
class Weight(Op):
    """A named constant. No pass knows this operator, so none folds it, changes its layout or merges it with another."""

    name: str
    data: Array

    __eq__, __hash__ = object.__eq__, object.__hash__

    def infer(self, check: Checker) -> TensorType:
        return TensorType(self.data.dtype, self.data.shape)


@dataclass(frozen=True)
class Absent(Op):
    """An optional input that is left out."""

    def infer(self, check: Checker) -> TensorType:
        return TensorType(INT64, (0,))


def standard(operator: str, result: TensorType, *inputs: Value, **attributes: Any) -> Value:
    return Standard(operator, tuple(attributes.items()), TensorType(result.dtype, result.shape))(*inputs)


def is_standard(value: Value, *operators: str) -> bool:
    return isinstance(value.op, Standard) and value.op.operator in operators


def stored_data(value: Value) -> Array | None:
    return value.op.data if isinstance(value.op, Constant | Weight) else None


def stored_scalar(value: Value) -> Any:
    """The element of a constant of rank 0, or None for any other value."""
    data = stored_data(value)
    return data.item() if data is not None and not data.ndim else None


def vector(numbers: Sequence[Dim]) -> Value:
    return extents(tuple(numbers), (len(numbers),))


def common_integer(dtype: DType) -> DType:
    """The type that holds `dtype`, of the two that ONNX Runtime has most kernels for. uint64 only fits by wrapping."""
    return INT32 if dtype.itemsize < INT32.itemsize or dtype == INT32 else INT64


Writer: TypeAlias = Callable[..., Value | None]
"""Takes an operator, its node and the node's inputs. Gives None where ONNX has no whole form for this node."""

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
    if isinstance(op, Standard | LaterOutput | Weight | Absent | Constant | Input):
        return None
    if has_writer(op) and (written := _WRITERS[type(op)](op, node, *node.inputs)) is not None:
        return written
    if isinstance(op, Composite):
        return op.decompose(*node.inputs)
    raise error(
        "it cannot be saved, because the ONNX opset that is written has no such operator",
        "keep the original file, or export the model without this node",
    )
