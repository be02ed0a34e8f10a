"""The sizes and shorthands that the cases share."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dunnock.ir.values import Value, apply
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.window import Window, WindowAxis

ROW_EDGES = [*range(19), 23, 24, 25]
VECTOR_EDGES = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65]
SPECIALS = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.0, 1e-30, 80.0, -80.0, 3e38)
INTEGER_TYPES = (np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64)
GEOMETRIES: dict[str, dict[str, Any]] = {
    "valid": {},
    "padded": {"pads": (1, 1)},
    "strided": {"stride": 2, "pads": (0, 1)},
    "dilated": {"dilation": 2, "pads": (2, 2)},
    "strided-and-dilated": {"stride": 3, "dilation": 2, "pads": (3, 1)},
    "pads-wider-than-the-window": {"pads": (4, 5)},
}


def over(**sizes: Sequence[int]) -> list[dict[str, int]]:
    return [dict(zip(sizes, values)) for values in itertools.product(*sizes.values())]


def relu(x: Value) -> Value:
    return apply("maximum", x, 0)


def window(*sizes: Any, stride: int = 1, dilation: int = 1, pads: tuple[int, int] = (0, 0)) -> Window:
    return tuple(WindowAxis(size, stride, dilation, *pads) for size in sizes)


def conv(x: Value, weights: Value, groups: int = 1, **geometry: Any) -> Value:
    return Conv(window(*weights.shape[:-2], **geometry), groups)(x, weights)


def same(x: Value, weights: Value, groups: int = 1) -> Value:
    return conv(x, weights, groups, pads=(weights.shape[0] // 2,) * 2)


def integer_edges(dtype: Any) -> tuple[int, ...]:
    limits = np.iinfo(dtype)
    return tuple(n for n in (limits.min, limits.max, -7, -1, 0, 1, 2, 3, 100) if n >= limits.min)
