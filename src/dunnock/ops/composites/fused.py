"""Element-wise work described as one formula, which a back end renders inside a single kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from dunnock.ir.dims import Dim
from dunnock.ir.graph import ancestry
from dunnock.ir.rules import Checker
from dunnock.ir.types import Array, DType, TensorType
from dunnock.ir.values import Composite, Op, Pointwise, Value, constant, data_of
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import broadcast_to
from dunnock.ops.primitives.reduction import Reduce
from dunnock.ops.primitives.sources import Input

T = TypeVar("T")


@dataclass(frozen=True)
class Read:
    """The formula's operand at `index`."""

    index: int


@dataclass(frozen=True)
class Literal:
    """Held as bytes, so that -0.0 differs from 0.0 and a NaN equals itself."""

    bits: bytes
    dtype: DType

    @property
    def array(self) -> Array:
        return np.frombuffer(self.bits, self.dtype).reshape(())


@dataclass(frozen=True)
class Call:
    """`arguments` are the positions of earlier terms."""

    op: Pointwise
    arguments: tuple[int, ...]


Formula: TypeAlias = tuple[Read | Literal | Call, ...]
"""Terms in order. The last is the result."""

COPY: Formula = (Read(0),)


def compute_formula(
    formula: Formula, operands: Sequence[T], literal: Callable[[Array], T], call: Callable[..., T]
) -> T:
    """`call` takes an operator and its arguments."""
    values: list[T] = []
    for term in formula:
        match term:
            case Read(index):
                values.append(operands[index])
            case Literal():
                values.append(literal(term.array))
            case Call(op, arguments):
                values.append(call(op, *(values[position] for position in arguments)))
    return values[-1]


def evaluate_formula(formula: Formula, operands: Sequence[Array]) -> Array:
    return compute_formula(formula, operands, np.asarray, lambda op, *arguments: op.evaluate(*arguments))


def result_type(formula: Formula, operands: Sequence[DType]) -> DType:
    return evaluate_formula(formula, [np.zeros(0, dtype) for dtype in operands]).dtype


def trace_formula(result: Value, operands: Sequence[Value]) -> Formula:
    """`result` must come from `operands` and scalar constants, by element-wise operators."""
    terms: dict[Value, Read | Literal | Call] = {}
    for node in ancestry([result]):
        if (data := data_of(node)) is not None:
            terms[node] = Literal(data.tobytes(), data.dtype)
        elif isinstance(node.op, Pointwise):
            terms[node] = Call(node.op, tuple(map(list(terms).index, node.inputs)))
        else:
            terms[node] = Read(operands.index(node))
    return tuple(terms.values())


@dataclass(frozen=True)
class Fused(Composite):
    """A formula over broadcast operands.

    With an `anchor`, the formula is its epilogue: the first `anchor_arity` inputs go to the anchor, whose result is
    operand 0.
    """

    formula: Formula
    result: TensorType
    anchor: Op | None = None
    anchor_arity: int = 0

    def infer(self, check: Checker, *inputs: TensorType) -> TensorType:
        return self.result

    def decompose(self, *inputs: Value) -> Value:
        operands = list(inputs[self.anchor_arity :])
        if self.anchor is not None:
            operands.insert(0, self.anchor(*inputs[: self.anchor_arity]))
        result = compute_formula(self.formula, operands, constant, lambda op, *arguments: op(*arguments))
        return broadcast_to(result, self.result.shape)


@dataclass(frozen=True)
class ReduceOf(Composite):
    """A reduction of a formula's results, which are never stored."""

    reduction: Reduce
    elements: Fused

    def infer(self, check: Checker, *inputs: TensorType) -> TensorType:
        return self.reduction.infer(check, self.elements.result)

    def decompose(self, *inputs: Value) -> Value:
        return self.reduction(self.elements.decompose(*inputs))


@dataclass(frozen=True)
class OfTakes(Composite):
    """A formula whose first `count` operands are gathered along `axis`. Each is two inputs: a tensor and indices."""

    axis: int
    count: int
    elements: Fused

    def infer(self, check: Checker, *inputs: TensorType) -> TensorType:
        return self.elements.result

    def decompose(self, *inputs: Value) -> Value:
        taken = (Take(self.axis)(*inputs[at : at + 2]) for at in range(0, 2 * self.count, 2))
        return self.elements.decompose(*taken, *inputs[2 * self.count :])


@dataclass(frozen=True)
class Link:
    """One operator of a chain, with how many of the chain's inputs it takes."""

    op: Op
    arity: int
    result: TensorType

    @property
    def anchor(self) -> Op | None:
        return self.op.anchor if isinstance(self.op, Fused) else self.op


@dataclass(frozen=True)
class Chain(Composite):
    """Operators of which each takes the result of the one before as its first input, and is its only reader."""

    links: tuple[Link, ...]

    def infer(self, check: Checker, *inputs: TensorType) -> TensorType:
        return self.links[-1].result

    def shared_out(self, inputs: Sequence[T]) -> list[list[T]]:
        rest = iter(inputs)
        return [list(itertools.islice(rest, link.arity)) for link in self.links]

    def decompose(self, *inputs: Value) -> Value:
        previous: list[Value] = []
        for link, own in zip(self.links, self.shared_out(inputs)):
            previous = [link.op(*previous, *own)]
        return previous[0]


def _flops_of(node: Value) -> Dim:
    """Of a composite, those of its parts."""
    if not isinstance(node.op, Composite):
        return node.op.flops(node.type, *(source.type for source in node.inputs))
    return sum(map(_flops_of, ancestry([node.op.decompose(*node.inputs)], stop=node.inputs)))


def flop_counter(node: Value) -> Callable[[], Dim]:
    """Only a profile calls it. It holds types, and no weights."""
    op, types = node.op, [source.type for source in node.inputs]
    return lambda: _flops_of(op(*(Input(str(place), type)() for place, type in enumerate(types))))
