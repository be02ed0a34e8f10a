"""Convolution and pooling."""

from __future__ import annotations

import functools
import itertools

import numpy as np

from dunnock.ir.values import Value
from dunnock.ops.composites.normalization import BatchNorm
from dunnock.ops.primitives.movement import pad, transpose
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.reduction import mean
from dunnock.plugin.cases.edges import (
    GEOMETRIES,
    SPECIALS,
    conv,
    over,
    relu,
    same,
    window,
)
from dunnock.plugin.cases.harness import Cases, case, fixed, given

WINOGRAD_TOLERANCE = 1e-4


def window_cases() -> Cases:
    """Convolution and pooling in every geometry, at fixed and at dynamic sizes, which get different kernels."""
    images = over(b=[1, 2], h=[5, 6], w=[5, 8, 9, 10, 16, 17, 23]) + over(b=[0], h=[5], w=[5])
    for (name, geometry), (kind, shape, sizes) in itertools.product(
        GEOMETRIES.items(), [("fixed", (2, 7, 24), [{}]), ("dynamic", ("b", "h", "w"), images)]
    ):
        for title, channels, weights, groups in [
            ("conv-of-3-channels", 3, fixed(3, 3, 3, 17), 1),
            ("conv", 9, fixed(3, 2, 9, 33), 1),
            ("depthwise", 19, fixed(3, 3, 1, 19), 19),
        ]:
            build = functools.partial(conv, groups=groups, **geometry)
            yield f"{title}-{name}-{kind}", case(build, given(*shape, channels), weights, sizes=sizes)
        for function in ("add", "maximum"):
            pool = Pool(function, window(2, 3, **geometry))
            yield f"pool-{function}-{name}-{kind}", case(pool, given(*shape, 17), sizes=sizes)
    for title, channels, filters, groups in [
        ("grouped", 24, (3, 3, 8, 15), 3),
        ("grouped-thinly", 8, (3, 3, 2, 20), 4),
        ("depthwise-with-multiplier", 5, (3, 3, 1, 10), 5),
        ("depthwise-5x5", 16, (5, 5, 1, 16), 16),
        ("depthwise-13x13", 5, (13, 13, 1, 5), 5),
        ("pointwise", 20, (1, 1, 20, 24), 1),
        ("dense", 16, (3, 3, 16, 16), 1),
    ]:
        for make in (fixed, given):
            build = functools.partial(same, groups=groups)
            yield (
                f"conv-{title}-{make.__name__}",
                case(build, given(2, 6, 9, channels), make(*filters), tolerance=WINOGRAD_TOLERANCE),
            )
    yield (
        "conv-of-planes",
        case(
            lambda x, w: transpose(same(transpose(x, (0, 2, 3, 1)), w), (0, 3, 1, 2)),
            given(2, 3, 9, 14),
            fixed(7, 7, 3, 8),
        ),
    )
    for rank in (1, 3):
        shape = (2, *(4, 5, 11)[-rank:])
        size = (3,) * rank
        yield f"conv-{rank}d", case(same, given(*shape, 8), fixed(*size, 8, 5))
        yield f"depthwise-{rank}d", case(functools.partial(same, groups=6), given(*shape, 6), fixed(*size, 1, 6))
    yield (
        "pool-keeps-nan",
        case(Pool("maximum", window(2, 2, stride=2)), given(1, 6, 6, 9, values=SPECIALS), tolerance=0),
    )
    yield "pool-of-bytes", case(Pool("maximum", window(3, 3, pads=(1, 1))), given(1, 5, 9, 21, dtype=np.int8))
    average = AveragePool(window(3, 3, stride=2, pads=(1, 2)), ((1, 1), (0, 0)))
    yield "average-pool", case(average, given(1, "h", "w", 5), sizes=over(h=[1, 4], w=[2, 9]))
    yield (
        "batch-norm-folds",
        case(
            lambda x, w, *p: relu(BatchNorm(3, 1e-3)(same(x, w), *p[:3], p[3] * p[3])),
            given(1, 5, 5, 4),
            fixed(3, 3, 4, 7),
            *[fixed(7)] * 4,
        ),
    )
    yield (
        "pad-joins-conv",
        case(lambda x, w: conv(pad(x, (0, 1, 0, 0), (0, 2, 3, 0)), w), given(1, 5, 5, 8), fixed(3, 3, 8, 7)),
    )
    yield (
        "pad-of-ones-does-not",
        case(lambda x, w: conv(pad(x, (0, 1, 0, 0), (0, 2, 3, 0), 1), w), given(1, 5, 5, 8), fixed(3, 3, 8, 7)),
    )


def winograd_cases() -> Cases:
    def residual(x: Value, weights: Value, bias: Value, custom_vjp: Value) -> Value:
        return mean(relu(same(x, weights) + bias + relu(custom_vjp)), [0])

    for side, channels, filters in [(8, 64, 64), (13, 63, 65), (14, 65, 47), (30, 48, 49), (7, 96, 80), (6, 48, 64)]:
        operands = given("b", side, side, channels), fixed(3, 3, channels, filters), fixed(filters)
        yield (
            f"3x3-at-{side}-pixels-{channels}-to-{filters}",
            case(
                residual, *operands, given("b", side, side, filters), sizes=over(b=[1, 3]), tolerance=WINOGRAD_TOLERANCE
            ),
        )
    # About one window in four holds a no-data value.
    gappy = (*np.linspace(-2, 2, 8000), np.nan, np.inf, -np.inf, 1e30, -9999)
    for side, make in [(7, given), (22, fixed)]:
        yield (
            f"3x3-at-{side}-pixels-with-outliers",
            case(same, given(2, side, side, 63, values=gappy), make(3, 3, 63, 64), tolerance=WINOGRAD_TOLERANCE),
        )
    sides = over(h=[3, 4, 5, 22], w=[3, 6, 7, 8, 9, 41])
    for pads in [(0, 0), (1, 1), (0, 3)]:
        build = functools.partial(conv, pads=pads)
        yield (
            f"3x3-any-size-padded-{pads}",
            case(build, given(1, "h", "w", 48), fixed(3, 3, 48, 48), sizes=sides, tolerance=WINOGRAD_TOLERANCE),
        )


FAMILIES = (window_cases, winograd_cases)
