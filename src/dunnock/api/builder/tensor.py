"""What a builder's methods take and give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypedDict

import numpy as np
import numpy.typing as npt

from dunnock.ir.dims import Dim, Expr
from dunnock.ir.info import shown
from dunnock.ir.types import Array, DType, Quantization
from dunnock.ir.values import Value
from dunnock.ops.constant_folding import ConstantFolder


@dataclass
class Draft:
    """What one builder has made so far."""

    inputs: dict[str, Value] = field(default_factory=dict)
    weights: dict[str, Array] = field(default_factory=dict)
    node_names: set[str] = field(default_factory=set)
    made: set[Value] = field(default_factory=set)
    extents: dict[str, Dim] = field(default_factory=dict)
    """The dynamic extents, by the text that `Tensor.shape` shows for them."""


class Tensor:
    """A tensor in a graph that is being built. It has no values. `name` is that of the call that made it."""

    __slots__ = ("_draft", "_name", "_quantization", "_value")

    def __init__(self, draft: Draft, value: Value, quantization: Quantization | None, name: str) -> None:
        self._draft, self._value, self._quantization, self._name = draft, value, quantization, name
        draft.extents.update({str(extent): extent for extent in value.shape if not isinstance(extent, int)})

    @property
    def name(self) -> str:
        return self._name

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def shape(self) -> tuple[int | str, ...]:
        """A dynamic extent is a str, which may be given back wherever a method takes a shape."""
        return shown(self._value.shape)

    @property
    def ndim(self) -> int:
        return self._value.rank

    @property
    def quantization(self) -> Quantization | None:
        return self._quantization

    def __repr__(self) -> str:
        meaning = "" if self._quantization is None else f" {self._quantization}"
        return f"<dunnock.Tensor {self._name!r} {self._value.type}{meaning}>"


def value_of(tensor: Tensor) -> Value:
    """The stored values."""
    return tensor._value


def draft_of(tensor: Tensor) -> Draft:
    return tensor._draft


Operand: TypeAlias = Tensor | Array | np.generic | float
"""An array becomes an unnamed constant. A Python number takes the type of the tensors beside it."""
ShapeLike: TypeAlias = Sequence[int | str]
Integers: TypeAlias = int | Sequence[int]
Amounts: TypeAlias = int | Sequence[int | Sequence[int]]
"""One amount for all, or for each axis either one for both ends or a pair."""


class Result(TypedDict, total=False):
    """The options that every operator takes."""

    name: str | None
    """The node's name in errors, profiles and placement."""
    quantization: Quantization | None
    """How to store the result. Left out, it is the one that the quantised operands share."""
    dtype: npt.DTypeLike | None
    """The type that holds a quantised result, or indices. A float type keeps the result of quantised operands real."""


def known_elements(tensor: Tensor) -> list[int | float | str] | None:
    """Its stored values, if no run is needed to tell. One that is a dynamic extent is a str, as in a shape."""
    if (data := ConstantFolder()(tensor._value)) is None:
        return None
    elements = data.ravel().tolist()
    tensor._draft.extents.update({str(each): each for each in elements if isinstance(each, Expr)})
    return [str(each) if isinstance(each, Expr) else each for each in elements]
