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
ROUNDER = 1.5 * 2**23
"""Adding this rounds to an integer, and leaves that integer in the low bits."""
_MANTISSA_BITS = 23

_EXP = (1, 1, 0.49999988, 0.16666518, 0.041669544, 0.008368993, 0.0013751151)
_ERF_BELOW_1 = (1.1283791, -0.37612626, 0.112835854, -0.026853811, 0.0051883254, -0.00080101733, 7.853788e-05)
_ERFC_ROOT = (1.260112, 0.4156759, 0.2013292, 0.05811773, 0.014687119, 0.0051917057, -0.00021687476, 0.00054788665)
"""erfc(1 + x) to the power of -1/8."""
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
    rounded = x.multiply_add(1 / math.log(2), ROUNDER)
    twos = rounded - ROUNDER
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


def erf(x: Vec) -> Vec:
    """Beyond 1 it is taken from its complement, so that GELU's 1 + erf(x) keeps its last bits."""
    size = x.intrinsic("fabs")
    inverse = _polynomial(size - 1, _ERFC_ROOT)
    for _ in range(3):
        inverse = inverse * inverse
    far = (x.like(1) - x.like(1) / inverse).intrinsic("copysign", x)
    return (size < 1).choose(x * _polynomial(x * x, _ERF_BELOW_1), far)


def tanh(x: Vec) -> Vec:
    size = x.intrinsic("fabs")
    result = size * _polynomial(size * size, _TANH[0]) / _polynomial(size * size, _TANH[1])
    return (size > 9).choose(1, (result > 1).choose(1, result)).intrinsic("copysign", x)
