"""Shape assertions: nodes that compute nothing, and only hold a rule about sizes until the sizes are known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.rules import Checker, broadcast_shapes, check_extents, mismatch
from dunnock.ir.types import TensorType
from dunnock.ir.values import Composite, Value
from dunnock.ops.primitives.movement import broadcast_to, reshape


@dataclass(frozen=True)
class ExpectShape(Composite):
    shape: Shape
    role: str

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        if x.rank != len(self.shape) or any(map(check.fails, map(dims.equal, x.shape, self.shape))):
            raise mismatch(f"its {self.role} must have the shape {list(self.shape)}, not {list(x.shape)}")
        return x.with_shape(self.shape)

    def decompose(self, x: Value) -> Value:
        return reshape(x, self.shape)


@dataclass(frozen=True)
class ExpectBroadcast(Composite):
    """`x` as it is, if it broadcasts against `shape`."""

    shape: Shape

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_extents(check, self.shape)
        broadcast_shapes(check, self.shape, x.shape)
        return x

    def decompose(self, x: Value) -> Value:
        return x


@dataclass(frozen=True)
class Expect(Composite):
    condition: Dim
    cause: str

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        if check.fails(self.condition):
            raise mismatch(self.cause.replace("{}", str(x)))
        return x

    def decompose(self, x: Value) -> Value:
        return x


def expect_shape(x: Value, shape: Sequence[Dim], role: str) -> Value:
    return x if x.shape == tuple(shape) else ExpectShape(tuple(shape), role)(x)


def expand(x: Value, shape: Shape) -> Value:
    """Broadcast both ways. The result's shape alone cannot show a wrong target where it keeps an extent of `x`."""
    check = Checker()
    result = broadcast_shapes(check, shape, x.shape)
    return broadcast_to(ExpectBroadcast(shape)(x) if check.undecided else x, result)


def expect(x: Value, condition: Dim, cause: str) -> Value:
    """`x`, refused now or once the sizes are known unless `condition` holds. `{}` in `cause` stands for its type."""
    return x if condition == 1 else Expect(condition, cause)(x)
