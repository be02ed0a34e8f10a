"""Winograd's transforms along one axis. They evaluate at 0, infinity and pairs of points, and interpolate back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.backends.cpu.codegen.vectors import Vec
from dunnock.ir.types import FLOAT16, FLOAT32, Array, DType

_NEAR, _FAR = 5 / 8, 3 / 2
"""The pairs of points for tiles of 4 in float16. They magnify its rounding far less than 1 and 2 do."""


@dataclass(frozen=True)
class Transforms:
    input: Callable[[Sequence[Vec]], list[Vec]]
    output: Callable[[Sequence[Vec]], list[Vec]]
    filter_along_axis: Array

    @property
    def filter(self) -> Array:
        """The matrix that turns the 9 taps of a filter into its points."""
        return np.kron(self.filter_along_axis, self.filter_along_axis).astype(FLOAT32)


def _input_2(d: Sequence[Vec]) -> list[Vec]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _output_2(m: Sequence[Vec]) -> list[Vec]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _input_4(d: Sequence[Vec]) -> list[Vec]:
    even, odd = d[2].multiply_add(-4, d[4]), d[1].multiply_add(-4, d[3])
    near_even, near_odd = d[4] - d[2], d[3] - d[1]
    return [
        (d[0] - d[2]).multiply_add(4, near_even),
        even + odd,
        even - odd,
        near_odd.multiply_add(2, near_even),
        near_odd.multiply_add(-2, near_even),
        near_odd.multiply_add(-4, d[5] - d[3]),
    ]


def _output_4(m: Sequence[Vec]) -> list[Vec]:
    even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even + far_even,
        far_odd.multiply_add(2, odd),
        far_even.multiply_add(4, even),
        far_odd.multiply_add(8, odd + m[5]),
    ]


def _half_input_4(d: Sequence[Vec]) -> list[Vec]:
    def end(first: Vec, second: Vec, third: Vec) -> Vec:
        return first.multiply_add((_NEAR * _FAR) ** 2, second.multiply_add(-(_NEAR**2) - _FAR**2, third))

    def pair(point: float, other: float) -> list[Vec]:
        even, odd = d[2].multiply_add(-(other**2), d[4]), d[1].multiply_add(-(other**2), d[3])
        return [odd.multiply_add(point, even), odd.multiply_add(-point, even)]

    return [end(*d[::2]), *pair(_NEAR, _FAR), *pair(_FAR, _NEAR), end(*d[1::2])]


def _half_output_4(m: Sequence[Vec]) -> list[Vec]:
    even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even + far_even,
        far_odd.multiply_add(_FAR, odd * _NEAR),
        far_even.multiply_add(_FAR**2, even * _NEAR**2),
        far_odd.multiply_add(_FAR**3, odd.multiply_add(_NEAR**3, m[5])),
    ]


def _filter_4(near: float, far: float) -> Array:
    pairs = [
        np.array([1, sign * point, point**2]) / (2 * point**2 * (point**2 - other**2))
        for point, other in ((near, far), (far, near))
        for sign in (1, -1)
    ]
    return np.array([[1 / (near * far) ** 2, 0, 0], *pairs, [0, 0, 1]])


def transforms_for(side: int, dtype: DType) -> Transforms:
    """For tiles of `side` outputs, whose products are of `dtype`."""
    if side == 2:
        return Transforms(_input_2, _output_2, np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2)
    if dtype == FLOAT16:
        return Transforms(_half_input_4, _half_output_4, _filter_4(_NEAR, _FAR))
    return Transforms(_input_4, _output_4, _filter_4(1, 2))
