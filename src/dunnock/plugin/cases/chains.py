"""Runs of layers that a back end may compute together, and products that it may take in parts."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from dunnock.ir.types import FLOAT32, UINT8
from dunnock.ir.values import Value, cast
from dunnock.ops.composites.quantization import saturate
from dunnock.ops.functions.resampling import resize
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import Concat, transpose
from dunnock.ops.primitives.pooling import Pool
from dunnock.plugin.cases.edges import conv, over, relu, same, window
from dunnock.plugin.cases.harness import Cases, case, fixed, given

_GEOMETRIES: dict[str, dict[str, Any]] = {
    "plain": {"pads": (1, 1)},
    "strided": {"stride": 2, "pads": (0, 1)},
    "dilated": {"dilation": 3, "pads": (3, 3)},
    "strided-and-dilated": {"stride": 2, "dilation": 2, "pads": (5, 2)},
}


def line_buffer_cases() -> Cases:
    """Runs of convolutions and windows that line-buffered fusion may compute a line at a time."""
    images = over(b=[1, 2], h=[3, 11], w=[3, 18]) + over(b=[0], h=[3], w=[3])
    for name, geometry in _GEOMETRIES.items():
        depthwise = functools.partial(conv, groups=20, **geometry)

        def block(
            x: Value, a: Value, bias: Value, b: Value, c: Value, depthwise: functools.partial[Value] = depthwise
        ) -> Value:
            return conv(relu(depthwise(relu(conv(x, a) + bias), b)), c)

        weights = fixed(1, 1, 9, 20), fixed(20), fixed(3, 3, 1, 20), fixed(1, 1, 20, 7)
        yield f"inverted-block-{name}", case(block, given("b", "h", "w", 9), *weights, sizes=images)

    def with_shortcuts(x: Value, a: Value, b: Value, c: Value, gate: Value) -> Value:
        return conv(same(conv(x, a) * gate, b, groups=96), c) + x

    weights = fixed(1, 1, 8, 96), fixed(5, 5, 1, 96), fixed(1, 1, 96, 8), given(2, 30, 1, 96)
    yield "inverted-block-with-shortcuts", case(with_shortcuts, given(2, 30, 31, 8), *weights)
    yield (
        "depthwise-then-pointwise",
        case(
            lambda x, a, b: conv(same(x, a, groups=5), b),
            given("b", "h", "w", 5),
            fixed(3, 3, 1, 5),
            fixed(1, 1, 5, 19),
            sizes=images,
        ),
    )

    def stem(x: Value, weights: Value) -> Value:
        return Pool("maximum", window(3, 3, stride=2, pads=(1, 1)))(
            conv(transpose(x, (0, 2, 3, 1)), weights, stride=2, pads=(2, 2))
        )

    yield "stem-then-pool", case(stem, given("b", 3, "h", "w"), fixed(5, 5, 3, 17), sizes=images)

    def in_bytes(x: Value, *weights: Value) -> Value:
        for each, op in zip(
            weights, [Conv(window(1, 1), 1, 3), Conv(window(3, 3, pads=(1, 1)), 20, 90), Conv(window(1, 1), 1, 128)]
        ):
            x = saturate(cast(op(x, each), FLOAT32) * 2.0**-9, 100, UINT8)
        return x

    levels = (
        fixed(1, 1, 6, 20, dtype=np.int8),
        fixed(3, 3, 1, 20, dtype=np.int16, values=range(-255, 256)),
        fixed(1, 1, 20, 9, dtype=np.int8),
    )
    yield "inverted-block-of-bytes", case(in_bytes, given("b", "h", "w", 6, dtype=UINT8), *levels, sizes=images)


def long_product_cases() -> Cases:
    for rows in (23, "m"):
        operands, sizes = (
            (given(rows, 2304), fixed(2304, 70), given(rows, 70)),
            over(m=[1, 5, 47]) if rows == "m" else [{}],
        )
        yield f"deep-product-of-{rows}-rows", case(lambda a, b, c: relu(matmul(a, b) + c), *operands, sizes=sizes)
    yield (
        "deep-convolution",
        case(functools.partial(conv, stride=2, pads=(1, 1)), given(1, 7, 9, 300), fixed(3, 3, 300, 40)),
    )
    yield (
        "3x3-over-many-small-images",
        case(same, given("b", 7, 7, 144), fixed(3, 3, 144, 160), sizes=over(b=[1, 3, 15]), tolerance=1e-4),
    )
    levels = [level * np.float32(0.013) for level in np.arange(-127, 128, dtype=FLOAT32)]
    yield (
        "row-by-scaled-bytes",
        case(lambda a, b, c: matmul(a, b) + c, given(2, 131), fixed(131, 150, values=levels), fixed(150)),
    )


def gather_cases() -> Cases:
    def enlarged(x: Value, other: Value) -> Value:
        larger = resize(x, other.shape[1:3], is_linear=True, aligns_corners=False, offset=0.5)
        return Concat(3)(larger * other, resize(x, other.shape[1:3], is_linear=False, aligns_corners=False, offset=0))

    yield (
        "resize-into-a-formula",
        case(enlarged, given(2, 3, 4, 21), given(2, "h", "w", 21), sizes=over(h=[1, 7], w=[2, 9])),
    )
    indices = given(2, 3, dtype=np.int32, values=range(-5, 5))
    yield "gather-with-a-bias", case(lambda x, at, bias: Take(1)(x, at) + bias, given(2, 5, 4, 6), indices, fixed(6))


FAMILIES = (line_buffer_cases, long_product_cases, gather_cases)
