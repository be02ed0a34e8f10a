"""The checks and the algebra that the shape rules of operators share."""

from __future__ import annotations

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Expr, Shape
from dunnock.ir.errors import DunnockError, error
from dunnock.ir.types import SMALL_FLOAT, SMALL_INTEGER, TensorType, kind_of

NUMERIC = "fiu"
MEND_FILE = "correct this node in the model, or export the model again"
MEND_SIZES = "give inputs of the sizes that the model was made for, or correct the model"
_KIND_NAMES = {
    "f": "floating-point",
    "i": "signed integer",
    "u": "unsigned integer",
    "b": "boolean",
    "T": "text",
    SMALL_FLOAT: "a float of at most 8 bits",
    SMALL_INTEGER: "an integer of 2 or 4 bits",
}


class Checker:
    """Given to a shape rule. It keeps the conditions that cannot be decided until the sizes are known."""

    def __init__(self) -> None:
        self.undecided: list[Expr] = []

    def fails(self, condition: Dim) -> bool:
        if isinstance(condition, Expr):
            self.undecided.append(condition)
            return False
        return not condition


def invalid(cause: str) -> DunnockError:
    """A broken rule of an operator that only a different file can mend."""
    return error(cause, MEND_FILE)


def mismatch(cause: str) -> DunnockError:
    """A broken rule about sizes, which may be the inputs' fault."""
    return error(cause, MEND_SIZES)


def check_kind(kinds: str, **operands: TensorType) -> None:
    for name, operand in operands.items():
        if kind_of(operand.dtype) not in kinds:
            raise invalid(f"{name} must be {' or '.join(_KIND_NAMES[kind] for kind in kinds)}, but is {operand}")


def check_same_dtype(*operands: TensorType) -> None:
    if len({operand.dtype for operand in operands}) > 1:
        raise invalid(f"its operands must have one type, but are {' and '.join(map(str, operands))}")


def check_extents(check: Checker, shape: Shape) -> None:
    if any(check.fails(dims.at_least(extent, 0)) for extent in shape):
        raise mismatch(f"its result would have a negative size, {list(shape)}")


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise invalid(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def normalize_axes(axes: tuple[int, ...], rank: int) -> tuple[int, ...]:
    result = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(result)) < len(result):
        raise invalid(f"the axes {list(axes)} name one axis twice")
    return result


def with_extent(shape: Shape, axis: int, *extents: dims.Dim) -> Shape:
    """`shape`, with `extents` in the place of one axis."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def left_pad(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def broadcast_shapes(check: Checker, *shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = left_pad(shapes[0], rank)
    for shape in shapes[1:]:
        pairs = list(zip(result, left_pad(shape, rank)))
        for a, b in pairs:
            if (
                b != 1
                and a not in (1, b)
                and check.fails(dims.maximum(dims.equal(a, b), dims.equal(a, 1), dims.equal(b, 1)))
            ):
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise mismatch(f"the shapes {listed} do not broadcast: {a} and {b} differ, and neither is 1")
        result = tuple(dims.broadcast(a, b) for a, b in pairs)
    return result
