"""What is known of a tensor before it has values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from dunnock.ir.dims import Dim, Shape, product

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

BOOL = np.dtype(np.bool_)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
INT8 = np.dtype(np.int8)
UINT8 = np.dtype(np.uint8)
INT16 = np.dtype(np.int16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
TEXT = np.dtypes.StringDType()

SMALL_FLOAT, SMALL_INTEGER = "F", "I"
"""The kinds of the types that only store numbers, one to a byte in memory. They are moved and cast, and no more."""

# The types of `ml_dtypes`, each with its kind and its bits. NumPy gives them the kind "V", and one of them "f".
_ADDED_TYPES = {
    "bfloat16": ("f", 16),
    **{f"float8_{name}": (SMALL_FLOAT, 8) for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    **{f"float6_{name}": (SMALL_FLOAT, 6) for name in ("e2m3fn", "e3m2fn")},
    "float4_e2m1fn": (SMALL_FLOAT, 4),
    **{f"{name}{bits}": (SMALL_INTEGER, bits) for name in ("int", "uint") for bits in (2, 4)},
}


def dtype_named(name: str) -> DType:
    """Imports `ml_dtypes` only for one of its own types."""
    if name in _ADDED_TYPES:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]
    return TEXT if name == "string" else np.dtype(name)


def is_numpy_type(dtype: DType) -> bool:
    return dtype.type.__name__ not in _ADDED_TYPES


def kind_of(dtype: DType) -> str:
    """`dtype.kind`, made true of every type: "f" is any float that has arithmetic, bfloat16 among them."""
    return dtype.kind if is_numpy_type(dtype) else _ADDED_TYPES[dtype.type.__name__][0]


def bit_width(dtype: DType) -> int:
    return 8 * dtype.itemsize if is_numpy_type(dtype) else _ADDED_TYPES[dtype.type.__name__][1]


def is_half(dtype: DType) -> bool:
    """float16 or bfloat16."""
    return dtype.itemsize == 2 and kind_of(dtype) == "f"


def is_power_of_two(dtype: DType) -> bool:
    """Whether it is the float that has only an exponent."""
    return dtype.type.__name__ == "float8_e8m0fnu"


def widened_dtype(dtype: DType) -> DType:
    """The type that holds every value of `dtype`, and that its arithmetic is done in."""
    if kind_of(dtype) == SMALL_INTEGER:
        return UINT8 if dtype.type.__name__.startswith("u") else INT8
    return FLOAT32 if is_half(dtype) or kind_of(dtype) == SMALL_FLOAT else dtype


def range_of(dtype: DType) -> tuple[float, float]:
    """The least and the largest finite value of a small type."""
    import ml_dtypes

    limits: Any = (ml_dtypes.iinfo if kind_of(dtype) == SMALL_INTEGER else ml_dtypes.finfo)(dtype)
    return float(limits.min), float(limits.max)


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


def parameters(quantization: Quantization, rank: int) -> tuple[Array, Array]:
    """The float32 scale and the int64 zero point, shaped to broadcast. Each is a scalar where it does not vary."""

    def shaped(numbers: Array) -> Array:
        if (numbers == numbers.flat[0]).all():
            return np.asarray(numbers.flat[0])
        assert quantization.axis is not None
        return numbers.reshape(-1, *[1] * (rank - 1 - quantization.axis))

    return shaped(np.asarray(quantization.scale, FLOAT32)), shaped(np.asarray(quantization.zero_point, INT64))
