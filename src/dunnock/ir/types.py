"""What is known of a tensor before it has values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from dunnock.ir.dims import Dim, Shape, product

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL = np.dtype(np.bool_)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
INT8 = np.dtype(np.int8)
UINT8 = np.dtype(np.uint8)
INT16 = np.dtype(np.int16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
TEXT = np.dtypes.StringDType()


def fingerprint(array: Array) -> bytes:
    """Equal for arrays of one type and shape exactly when their elements are the same. Text is held by pointer."""
    return repr(array.tolist()).encode() if array.dtype == TEXT else array.tobytes()


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """`real = (stored - zero_point) * scale`, with one pair in all, or one for each position on `axis`."""

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...] = 0
    axis: int | None = None


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape
    quantization: Quantization | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    def with_shape(self, shape: Shape) -> TensorType:
        return replace(self, shape=shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"
