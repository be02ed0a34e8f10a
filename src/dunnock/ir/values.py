"""Operators and the values that they give, with the few operators that Python's own arithmetic on a value builds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from dunnock.ir import dims
from dunnock.ir.conversion import converted
from dunnock.ir.dims import Dim, Expr, Shape
from dunnock.ir.errors import Origin
from dunnock.ir.functions import FUNCTIONS
from dunnock.ir.limits import check_numbers, check_shape
from dunnock.ir.rules import Checker, broadcast_shapes, check_kind, check_same_dtype, invalid
from dunnock.ir.types import BOOL, FLOAT32, INT64, TEXT, Array, DType, TensorType, is_half

Operand: TypeAlias = "Value | float | Expr"


@dataclass(frozen=True)
class Op:
    """An operator. Its fields are its attributes, and calling it adds a node: `Transpose((1, 0))(x)`."""

    def infer(self, check: Checker, *inputs: Any, **_: Any) -> TensorType:
        """The result's type, from one `TensorType` an input. Raises a `DunnockError` for a broken rule."""
        raise NotImplementedError

    def flops(self, result: TensorType, *inputs: Any, **_: Any) -> Dim:
        return 0

    def updated_by(self) -> str | None:
        """For an input that is state, the output that is written into its memory."""
        return None

    def __call__(self, *inputs: Value) -> Value:
        check = Checker()
        result = self.infer(check, *(value.type for value in inputs))
        check_shape(result.shape)
        return Value(self, inputs, result, tuple(check.undecided))


@dataclass(frozen=True)
class Primitive(Op):
    """An operator with a meaning in NumPy, which every back end implements for itself."""

    def evaluate(self, *inputs: Any, **_: Any) -> Array:
        """Called once every symbolic attribute has been bound to a number."""
        raise NotImplementedError


@dataclass(frozen=True)
class Composite(Op):
    """An operator defined by others. A back end may claim it whole."""

    def decompose(self, *inputs: Any, **_: Any) -> Value:
        raise NotImplementedError

    def infer(self, check: Checker, *inputs: Any, **_: Any) -> TensorType:
        raise NotImplementedError


@dataclass(frozen=True)
class Label:
    """Says that a value equals the file's tensor `name`, after `moves` that only rearrange or recode it."""

    name: str
    moves: tuple[Op, ...] = ()


class Value:
    """A node, and the one tensor that it produces. Only `origins` and `labels` change after it is made.

    Only a private copy of a graph is given labels. Passes carry them along, and decide nothing by them.
    """

    __slots__ = ("depth", "inputs", "labels", "op", "origins", "requirements", "type")

    def __init__(self, op: Op, inputs: tuple[Value, ...], type: TensorType, requirements: tuple[Expr, ...]) -> None:
        self.op = op
        self.inputs = inputs
        self.type = type
        self.requirements = requirements
        self.origins: tuple[Origin, ...] = ()
        self.labels: tuple[Label, ...] = ()
        self.depth: int = 1 + max((value.depth for value in inputs), default=0)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def origin(self) -> Origin | None:
        return self.origins[0] if self.origins else None

    def with_inputs(self, inputs: tuple[Value, ...]) -> Value:
        """This node over other inputs of the same types."""
        if inputs == self.inputs:
            return self
        copy = Value(self.op, inputs, self.type, self.requirements)
        copy.origins, copy.labels = self.origins, self.labels
        return copy

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> Value:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return apply("divide", other, self)

    def __neg__(self) -> Value:
        return apply("negative", self)

    def __lt__(self, other: Operand) -> Value:
        return apply("less", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("less", other, self)

    def __repr__(self) -> str:
        return f"<{self.op} -> {self.type}>"


class Constant(Primitive):
    """Read-only data. `name` is set for a weight of the user's file."""

    data: Array
    name: str | None

    def __init__(self, data: Array, name: str | None = None) -> None:
        self.data = data.view()
        self.data.flags.writeable = False
        self.name = name

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.data, self.name)

    def infer(self, check: Checker) -> TensorType:
        return TensorType(self.data.dtype, self.data.shape)

    def evaluate(self) -> Array:
        return self.data


@dataclass(frozen=True)
class Extents(Primitive):
    """A small tensor of numbers that follow from the input shapes."""

    values: tuple[Dim, ...]
    shape: tuple[int, ...]
    dtype: DType = INT64

    def infer(self, check: Checker) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def evaluate(self) -> Array:
        check_numbers(self.values)
        return np.array(self.values).astype(self.dtype).reshape(self.shape)


def constant(data: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Value:
    return Constant(np.asarray(data, dtype))()


def extents(values: tuple[Dim, ...], shape: tuple[int, ...], dtype: DType = INT64) -> Value:
    op = Extents(values, shape, dtype)
    return constant(op.evaluate()) if dims.is_static(values) else op()


def data_of(value: Value) -> Array | None:
    return value.op.data if isinstance(value.op, Constant) else None


def scalar_of(value: Value) -> Any:
    """The one element of a constant, or None for any other value."""
    data = data_of(value)
    return data.item() if data is not None and data.size == 1 else None


@dataclass(frozen=True)
class Pointwise(Primitive):
    def flops(self, result: TensorType, *inputs: TensorType) -> Dim:
        return result.size


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """One of `FUNCTIONS`. A NaN in `maximum` or `minimum` gives NaN, on whichever side it stands."""

    function: str

    def infer(self, check: Checker, *inputs: TensorType) -> TensorType:
        function = FUNCTIONS[self.function]
        if len(inputs) != function.arity:
            raise invalid(f"it takes {function.arity} input(s), but has {len(inputs)}")
        operands = inputs
        if self.function == "where":
            check_kind("b", condition=inputs[0])
            operands = inputs[1:]
        check_same_dtype(*operands)
        check_kind(function.kinds, input=operands[0])
        shape = broadcast_shapes(check, *(operand.shape for operand in inputs))
        return TensorType(BOOL if function.compares else operands[0].dtype, shape)

    def evaluate(self, *inputs: Array) -> Array:
        function = FUNCTIONS[self.function]
        operands = (x.astype(FLOAT32) if is_half(x.dtype) else x for x in inputs)
        with np.errstate(all="ignore"):
            return np.asarray(function.meaning(*operands), BOOL if function.compares else inputs[-1].dtype)


@dataclass(frozen=True)
class Cast(Pointwise):
    """A float becomes an integer by rounding toward zero and saturating; NaN becomes 0.

    An integer of 2 or 4 bits takes the low bits of the nearest whole number. A float is the nearest, ties to even, and
    overflows to infinity, or failing that to NaN, or failing that to its largest. The float that holds only powers of
    two rounds down. Text has the fewest digits that give the number back, and no exponent.
    """

    dtype: DType

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return converted(x, self.dtype)


def apply(function: str, *operands: Operand) -> Value:
    """Call a function of the table. Numbers and extents take the type of the last tensor among `operands`."""
    dtype = [operand for operand in operands if isinstance(operand, Value)][-1].dtype
    return Elementwise(function)(*(as_value(operand, dtype) for operand in operands))


def as_value(operand: Operand, dtype: DType) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Expr):
        return cast(extents((operand,), ()), dtype)
    if dtype == TEXT and operand == 0:  # What fills a gap.
        return constant("", TEXT)
    check_numbers([operand])
    return constant(Cast(dtype).evaluate(np.asarray(operand)))


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Cast(dtype)(x)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return apply("where", condition, chosen, otherwise)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return apply("minimum", apply("maximum", x, low), high)


def is_call(value: Value, function: str) -> bool:
    return isinstance(value.op, Elementwise) and value.op.function == function
