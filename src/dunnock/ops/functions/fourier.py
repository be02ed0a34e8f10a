"""The discrete Fourier transform along the last axis, in matrix products. A complex tensor is a pair of real ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dunnock.ir import dims
from dunnock.ir.rules import mismatch
from dunnock.ir.types import Array, DType
from dunnock.ir.values import Value, constant
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import move_axis, narrow, reshape, resized

_LONGEST = 1 << 24
_LONGEST_DIRECT = 512
"""Up to here one product with the whole matrix is used. Beyond, its size and its cost grow too fast."""


@dataclass(frozen=True)
class Signal:
    real: Value
    imaginary: Value | None = None

    def map(self, change: Callable[[Value], Value]) -> Signal:
        return Signal(change(self.real), None if self.imaginary is None else change(self.imaginary))

    def conjugate(self) -> Signal:
        return Signal(self.real, None if self.imaginary is None else -self.imaginary)

    def times(self, factor: Array, multiply: Callable[[Value, Value], Value] = Value.__mul__) -> Signal:
        dtype: DType = self.real.dtype
        a, b = constant(factor.real, dtype), constant(factor.imag, dtype)
        real, imaginary = multiply(self.real, a), multiply(self.real, b)
        if self.imaginary is None:
            return Signal(real, imaginary)
        return Signal(real - multiply(self.imaginary, b), imaginary + multiply(self.imaginary, a))


def checked_length(length: int) -> int:
    if not 1 <= length <= _LONGEST:
        raise mismatch(f"the length of its transform must be from 1 to {_LONGEST}, but is {length}")
    return length


def with_length(x: Value, length: int) -> Value:
    return resized(x, x.rank - 1, length)


def _roots(steps: Array, period: int) -> Array:
    """exp(-2 pi i steps / period), exact at the quarter turns so that a real signal's real bins stay real."""
    steps = steps % period
    roots = np.exp(-2j * np.pi * steps / period)
    return np.where(4 * steps % period == 0, roots.round(), roots)


def transform(x: Signal, length: int, bins: int) -> Signal:
    """The first `bins` of the spectrum of a last axis of `length`."""
    leading = x.real.shape[:-1]
    rows = x.map(lambda part: reshape(part, (dims.product(leading), length)))
    if length <= _LONGEST_DIRECT:
        spectrum = rows.times(_roots(np.outer(np.arange(length), np.arange(bins)), length), MatMul())
    else:
        divisor = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        spectrum = _by_factors(rows, divisor, length // divisor) if divisor > 1 else _by_chirp(rows, length)
    return spectrum.map(lambda part: reshape(narrow(part, 1, 0, bins), (*leading, bins)))


def inverse_transform(x: Signal, length: int) -> Signal:
    return transform(x.conjugate(), length, length).conjugate().map(lambda part: part / length)


def _by_factors(x: Signal, first: int, second: int) -> Signal:
    """Cooley and Tukey's: the signal as a matrix is transformed down its columns, twisted, and then along its rows."""
    rows, length = x.real.shape[0], first * second
    columns = transform(x.map(lambda part: move_axis(reshape(part, (rows, first, second)), 1, 2)), first, first)
    twisted = columns.times(_roots(np.outer(np.arange(second), np.arange(first)), length))
    spectrum = transform(twisted.map(lambda part: move_axis(part, 1, 2)), second, second)
    return spectrum.map(lambda part: reshape(move_axis(part, 1, 2), (rows, length)))


def _by_chirp(x: Signal, length: int) -> Signal:
    """Bluestein's: a prime length becomes a convolution, which a transform of a power of two computes."""
    chirp, size = _roots(np.arange(length) ** 2, 2 * length), 1 << (2 * length - 2).bit_length()
    response = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = transform(x.times(chirp).map(lambda part: with_length(part, size)), size, size)
    convolved = inverse_transform(spectrum.times(np.fft.fft(response)), size)
    return convolved.map(lambda part: narrow(part, 1, 0, length)).times(chirp)
