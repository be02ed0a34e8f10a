"""The NumPy meaning of a change of element type. Every conversion rounds once."""

from __future__ import annotations

import math

import numpy as np

from dunnock.ir.errors import error
from dunnock.ir.types import (
    FLOAT32,
    FLOAT64,
    INT64,
    SMALL_FLOAT,
    SMALL_INTEGER,
    TEXT,
    UINT8,
    Array,
    DType,
    bit_width,
    is_half,
    is_power_of_two,
    kind_of,
    widened_dtype,
)

EXACT_INTEGERS = 2.0**53
"""float64 holds every integer up to this."""
INEXACT_BITS = 2**11 - 1
"""The bits of a larger integer that float64 may lack."""
_EXPONENT_BIAS, _EXPONENT_OF_NAN = 127, 255


def converted(x: Array, dtype: DType) -> Array:
    if x.dtype == dtype:
        return x.copy()
    with np.errstate(all="ignore"):
        result = _converted(x.ravel().astype(widened_dtype(x.dtype), copy=False), dtype)
    return result.reshape(x.shape)


def _converted(x: Array, dtype: DType) -> Array:
    if dtype == TEXT:
        return np.array(list(map(_spelled, x)), TEXT)
    if x.dtype == TEXT:
        return _converted(_parsed(x, dtype), dtype)
    if is_power_of_two(dtype):
        return _exponents(x.astype(FLOAT64)).view(dtype)
    if kind_of(dtype) == SMALL_INTEGER:
        whole = _converted(np.rint(x), INT64) if x.dtype.kind == "f" else x
        return np.asarray(whole.astype(UINT8) & (2 ** bit_width(dtype) - 1)).view(dtype)
    if is_half(dtype) or kind_of(dtype) == SMALL_FLOAT:
        return _rounded_to_odd(x).astype(dtype)
    result = x.astype(dtype)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        limits, wide = np.iinfo(dtype), x.astype(FLOAT64)
        result[wide >= limits.max] = limits.max
        result[wide <= limits.min] = limits.min
        result[np.isnan(x)] = 0
    return result


def _rounded_to_odd(x: Array) -> Array:
    """As float32, with the last bit set where any were lost, so that rounding again meets no false tie."""
    if x.dtype == FLOAT32 or x.dtype.itemsize < FLOAT32.itemsize:
        return x.astype(FLOAT32, copy=False)
    if x.dtype.kind in "iu" and x.dtype.itemsize == INT64.itemsize:
        lost = x & INEXACT_BITS
        x = np.where(np.abs(x.astype(FLOAT64)) < EXACT_INTEGERS, x, (x - lost) | ((lost != 0) << 11).astype(x.dtype))
    exact = x.astype(FLOAT64)
    nearest = exact.astype(FLOAT32)
    overshoots, falls_short = np.abs(nearest) > np.abs(exact), np.abs(nearest) < np.abs(exact)
    return np.asarray((nearest.view(np.uint32) - overshoots) | (overshoots | falls_short)).view(FLOAT32)


def _exponents(x: Array) -> Array:
    """The code of the largest power of two that is no larger in size."""
    codes = np.frexp(x)[1] - 1 + _EXPONENT_BIAS
    exists = np.isfinite(x) & (x != 0) & (codes >= 0) & (codes < _EXPONENT_OF_NAN)
    return np.where(exists, codes, _EXPONENT_OF_NAN).astype(UINT8)


def _spelled(number: np.generic) -> str:
    if not isinstance(number, np.floating):
        return str(int(number.item()))
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else "INF" if number > 0 else "-INF"
    return np.format_float_positional(number, trim="-")


def _parsed(texts: Array, dtype: DType) -> Array:
    """Whole numbers are read as such, since float64 would lose their last digits."""
    is_whole = kind_of(dtype) in "iu"
    numbers = np.empty(texts.shape, dtype if is_whole else FLOAT64)
    for place, text in enumerate(texts.tolist()):
        try:
            digits = text.strip().lstrip("+-")
            numbers[place] = (int(text) if digits.isdecimal() else int(float(text))) if is_whole else float(text)
        except (ValueError, OverflowError):
            raise error(
                f"the text {text!r} is not a number that {dtype} can hold", "check the input that it comes from"
            ) from None
    return numbers
