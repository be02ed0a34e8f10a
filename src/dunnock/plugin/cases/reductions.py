"""Reductions and normalisation."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from dunnock.ops.composites.cumulative import Accumulate
from dunnock.ops.composites.normalization import Softmax, Standardize
from dunnock.ops.primitives.movement import narrow, transpose
from dunnock.ops.primitives.reduction import ArgExtreme, Reduce, reduce
from dunnock.plugin.cases.edges import (
    SPECIALS,
    VECTOR_EDGES,
    over,
    relu,
)
from dunnock.plugin.cases.harness import Cases, case, given


def reduction_cases() -> Cases:
    """Each choice of axes, and the inputs on which a naive sum, softmax or variance loses its accuracy."""
    function: Any
    for function, axes in itertools.product(("add", "maximum"), [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)]):
        build = Reduce(function, axes)
        yield f"{function}-over-{axes}", case(build, given(3, 65, 19), tolerance=5e-5)
        yield (
            f"{function}-over-{axes}-dynamic",
            case(build, given("a", 5, "c"), sizes=over(a=[0, 1, 3], c=[0, 1, 16, 21])),
        )
    for function, dtype in itertools.product(("add", "multiply", "minimum"), (np.uint8, np.int64, np.float64)):
        yield (
            f"{function}-{dtype.__name__}",
            case(lambda x, f=function: [reduce(f, x, [0]), reduce(f, x, [1])], given(5, 21, dtype=dtype)),
        )
    yield "any-and-all", case(lambda x: [reduce("maximum", x, [1]), reduce("minimum", x, [0])], given(3, 3, dtype=bool))
    yield (
        "maximum-keeps-nan",
        case(lambda x: [reduce("maximum", x, [a]) for a in (0, 1)], given(9, 19, values=SPECIALS), tolerance=0),
    )
    yield (
        "a-long-sum-stays-accurate",
        case(lambda x: reduce("add", x, [0]), given(3_000_001, values=(0.1, 0.3)), tolerance=1e-6),
    )
    yield (
        "argmax-of-ties",
        case(lambda x: [ArgExtreme("maximum", 1, last)(x) for last in (False, True)], given(9, 35, values=(1, 2, 3))),
    )
    yield (
        "running-totals",
        case(
            lambda x: [Accumulate("add", axis)(x) for axis in range(3)] + [Accumulate("multiply", 1)(x)],
            given(2, 5, "n"),
            sizes=over(n=[0, 1, 7, 16, 17, 33]),
        ),
    )
    yield "long-running-total", case(Accumulate("add", 0), given(200_000, values=(0.1,)))
    yield (
        "running-totals-of-a-view-wrap",
        case(lambda x: Accumulate("add", 0)(transpose(x, (1, 0))), given(19, 6, dtype=np.int8)),
    )
    lengths = over(n=[*VECTOR_EDGES, 1023, 1024, 1025])
    yield "softmax", case(Softmax(1), given(3, "n"), sizes=lengths)
    yield "softmax-masked", case(Softmax(1), given(50, 3, values=(-np.inf, -3e38, 0, 90, np.nan)))
    yield "softmax-across-rows", case(Softmax(0), given(5, 19))
    yield "softmax-in-place", case(lambda x: reduce("add", Softmax(1)(relu(x)) * x, [0]), given(9, 37))
    yield "layer-norm", case(lambda x, g: Standardize((1,), 1e-5)(x) * g + 1, given(3, "n"), given("n"), sizes=lengths)
    yield "layer-norm-far-from-zero", case(Standardize((1,), 1e-5), given(3, 64, values=(1000, 1001, 1003)))
    yield "instance-norm", case(lambda x, g: Standardize((2, 3), 1e-5)(x) * g, given(2, 3, 5, 7), given(3, 1, 1))
    yield (
        "norm-with-a-gain-that-splits-its-rows",
        case(lambda x, g: Standardize((1, 2), 1e-5)(x) * g, given(2, 5, 7), given(5, 1)),
    )
    yield "norm-of-a-view", case(lambda x: Standardize((1, 2), 1e-5)(narrow(x, 2, 1, 5)), given(2, 5, 7))


FAMILIES = (reduction_cases,)
