"""A tensor as users are told of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from dunnock.ir.dims import Shape
from dunnock.ir.types import DType, Quantization

Keys: TypeAlias = tuple[int, ...] | tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """An input or an output. A dynamic dimension is a str: its name, or a formula over such names.

    For a sequence, the rest describes its tensors. `shape` is None where even the rank is open, and `dtype` likewise.
    """

    name: str = ""
    dtype: DType
    shape: tuple[int | str, ...]
    quantization: Quantization | None = None
    is_sequence: bool = False
    is_optional: bool = False
    keys: Keys | None = None
    """For an output of ONNX's ZipMap, which a run gives as a list with a dict by these keys for each row."""


def shown(shape: Shape) -> tuple[int | str, ...]:
    return tuple(extent if isinstance(extent, int) else str(extent) for extent in shape)
