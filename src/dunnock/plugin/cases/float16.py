"""Cases for `precision="float16"`: float32 graphs whose kernels may store and compute in halves."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from dunnock.ir.values import Value, apply, clip
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import Concat, pad, transpose
from dunnock.ops.primitives.pooling import Pool
from dunnock.plugin.cases.edges import GEOMETRIES, ROW_EDGES, conv, over, relu, same, window
from dunnock.plugin.cases.harness import Case, Cases, Tensor, case, fixed, given

_SMALL = np.random.default_rng(0).normal(0, 0.1, 999).tolist()


def _rounded(build: Callable[..., Value], *operands: Tensor, **options: object) -> Case:
    """The bound is on the worst element, and so several times the error in norm."""
    return case(build, *operands, tolerance=3e-2, **options)


def _weights(*shape: int) -> Tensor:
    return fixed(*shape, values=_SMALL)


def _inverted_block(
    x: Value, expand: Value, depthwise: Value, project: Value, bias: Value, **geometry: object
) -> Value:
    wide = clip(conv(x, expand) + bias, 0, 6)
    return conv(clip(conv(wide, depthwise, 43, **geometry) + bias, 0, 6), project)


def _moves(x: Value, weights: Value) -> Value:
    y = conv(transpose(x, (0, 2, 3, 1)), weights)
    pooled = pad(Pool("maximum", window(2, 2))(y), (0, 1, 0, 0), (0, 0, 1, 0), 0)
    return Concat(3)(y * apply("sigmoid", y), pooled + y)


def _cases() -> Cases:
    operands: tuple[Tensor, ...]
    for columns in (1, 7, 8, 9, 17, 33, 65):
        operands = given("m", 21), _weights(21, columns), fixed(columns)
        yield f"{columns}-columns", _rounded(lambda a, b, c: relu(matmul(a, b) + c), *operands, sizes=over(m=ROW_EDGES))
    for depth in (1, 7, 8, 9, 160, 161, 256, 300):
        yield f"depth-{depth}", _rounded(matmul, given(9, depth), _weights(depth, 20))
    for name, geometry in GEOMETRIES.items():
        images, build = over(b=[1, 2], w=[5, 9, 23]), functools.partial(conv, **geometry)
        for channels in (3, 21):
            operands = given("b", 6, "w", channels), _weights(3, 3, channels, 13)
            yield f"{channels}-channels-{name}", _rounded(build, *operands, sizes=images)
        operands = given("b", 6, "w", 5), _weights(1, 1, 5, 43), _weights(3, 3, 1, 43), _weights(1, 1, 43, 9), fixed(43)
        yield f"block-{name}", _rounded(functools.partial(_inverted_block, **geometry), *operands, sizes=images)
    operands = given(1, 60, 61, 5), _weights(1, 1, 5, 43), _weights(3, 3, 1, 43), _weights(1, 1, 43, 9), fixed(43)
    yield "line-buffered", _rounded(functools.partial(_inverted_block, pads=(1, 1)), *operands)
    yield "grouped", _rounded(functools.partial(conv, groups=3), given(1, 5, 6, 12), _weights(3, 3, 4, 15))
    yield "moves", _rounded(_moves, given(2, 3, 6, 7), _weights(1, 1, 3, 11))
    for size, channels in ((6, 40), (14, 170)):
        operands = given(2, size, size + 1, channels), _weights(3, 3, channels, 40)
        # The corners of a tile carry several times the rounding of a direct sum.
        yield f"winograd-{size}", case(same, *operands, tolerance=0.1)


FLOAT16_CASES = {name.replace(" ", ""): each for name, each in _cases()}
