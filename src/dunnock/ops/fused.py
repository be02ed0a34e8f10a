"""Element-wise work described as one formula, which a back end renders inside a single kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dunnock.ir.graph import Checker, Op, Value
from dunnock.ir.types import Array, DType, TensorType
from dunnock.ops.base import Composite
from dunnock.ops.elementwise import Pointwise
from dunnock.ops.movement import broadcast_to
from dunnock.ops.sources import constant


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
        values: list[Value] = []
        for term in self.formula:
            match term:
                case Read(index):
                    values.append(operands[index])
                case Literal():
                    values.append(constant(term.array))
                case Call(op, arguments):
                    values.append(op(*(values[position] for position in arguments)))
        return broadcast_to(values[-1], self.result.shape)
