"""Vector forms of the float32 functions that LLVM would turn into a library call for each lane.

The coefficients are fits for the least relative error. Each function is within 5e-7 of the true value, relatively;
`exp` gives 0 where the result would be subnormal.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from dunnock.backends.cpu.codegen.vectors import Vec
from dunnock.ir.types import FLOAT32, INT32

_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23
"""Adding this rounds to an integer, and leaves that integer in the low bits."""
_MANTISSA_BITS = 23

_EXP = (1, 1, 0.49999988, 0.16666518, 0.041669544, 0.008368993, 0.0013751151)
_ERF = (
    (1.1283791, 0.18966761, 0.052668188, 0.0037383805, 0.0002850631, 2.0664688e-06),
    (1.0, 0.50142133, 0.113819286, 0.014914346, 0.0011573848, 3.8270024e-05),
)
_TANH = (
    (1.0, 0.13381027, 0.0034955891, 2.0609097e-05, 1.3354681e-08),
    (1.0, 0.46714342, 0.025876986, 0.00032856365, 7.776567e-07),
)


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def exp(x: Vec) -> Vec:
    rounded = x.multiply_add(1 / math.log(2), _ROUNDER)
    twos = rounded - _ROUNDER
    rest = twos.multiply_add(-_LN2_LOW, twos.multiply_add(-_LN2_HIGH, x))
    exponent = rounded.convert("bitcast", INT32).apply("shift_left", _MANTISSA_BITS)
    result = (_polynomial(rest, _EXP).convert("bitcast", INT32) + exponent).convert("bitcast", FLOAT32)
    return (x < -87.33).choose(0, (x <= 88.72283).choose(result, x + math.inf))


def log(x: Vec) -> Vec:
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.choose(x * 2.0**_MANTISSA_BITS, x).convert("bitcast", INT32)
    # Measured from the square root of a half, the mantissa lands where the series is short.
    twos = (bits - x.like(math.sqrt(0.5)).convert("bitcast", INT32)).apply("shift_right", _MANTISSA_BITS)
    mantissa = (bits - twos.apply("shift_left", _MANTISSA_BITS)).convert("bitcast", FLOAT32)
    exponent = is_subnormal.choose(twos - _MANTISSA_BITS, twos).convert("sitofp", FLOAT32)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / odd for odd in (1, 3, 5, 7, 9)])
    result = exponent.multiply_add(_LN2_HIGH, exponent.multiply_add(_LN2_LOW, series))
    return (x < 0).choose(math.nan, x.apply("equal", 0).choose(-math.inf, (x < math.inf).choose(result, x)))


def _odd_rational(x: Vec, coefficients: tuple[Sequence[float], Sequence[float]], limit: float) -> Vec:
    """A function that rises from -1 to 1, and is exactly that beyond `limit`."""
    size = x.intrinsic("fabs")
    square = size * size
    result = size * _polynomial(square, coefficients[0]) / _polynomial(square, coefficients[1])
    return (size > limit).choose(1, (result > 1).choose(1, result)).intrinsic("copysign", x)


def erf(x: Vec) -> Vec:
    return _odd_rational(x, _ERF, 3.9)


def tanh(x: Vec) -> Vec:
    return _odd_rational(x, _TANH, 9)
