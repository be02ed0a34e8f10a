"""The sizes and shorthands that the cases share."""

import itertools

import numpy as np

from dunnock.ops.convolution import Conv
from dunnock.ops.elementwise import apply
from dunnock.ops.window import WindowAxis

ROW_EDGES = [*range(19), 23, 24, 25]
VECTOR_EDGES = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65]
SPECIALS = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.0, 1e-30, 80.0, -80.0, 3e38)
GEOMETRIES = {
    "valid": {},
    "padded": {"pads": (1, 1)},
    "strided": {"stride": 2, "pads": (0, 1)},
    "dilated": {"dilation": 2, "pads": (2, 2)},
    "strided-and-dilated": {"stride": 3, "dilation": 2, "pads": (3, 1)},
    "pads-wider-than-the-window": {"pads": (4, 5)},
}


def over(**sizes):
    return [dict(zip(sizes, values)) for values in itertools.product(*sizes.values())]


def relu(x):
    return apply("maximum", x, 0)


def window(*sizes, stride=1, dilation=1, pads=(0, 0)):
    return tuple(WindowAxis(size, stride, dilation, *pads) for size in sizes)


def conv(x, weights, groups=1, **geometry):
    return Conv(window(*weights.shape[:-2], **geometry), groups)(x, weights)


def same(x, weights, groups=1):
    return conv(x, weights, groups, pads=(weights.shape[0] // 2,) * 2)
