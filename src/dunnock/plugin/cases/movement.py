"""Moving, gathering, scattering and sorting."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from dunnock.ir.values import Value
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Concat, broadcast_to, narrow, pad, reshape, transpose
from dunnock.ops.primitives.reduction import mean
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sorting import ArgSort
from dunnock.plugin.cases.edges import (
    SPECIALS,
    integer_edges,
    over,
    relu,
    same,
)
from dunnock.plugin.cases.harness import Cases, case, fixed, given


def movement_cases() -> Cases:
    """Views, the copies that they sometimes need, and results that are written straight into a concatenation."""
    dtype: Any
    for order in itertools.permutations(range(3)):
        yield f"transpose-{order}", case(functools.partial(transpose, order=order), given(3, 17, 130), tolerance=0)
    sides = over(m=[0, 1, 5, 17, 129], n=[1, 16, 127, 128])
    yield "transpose-any", case(lambda x: transpose(x, (1, 0)), given("m", "n"), sizes=sides, tolerance=0)
    for dtype in (bool, np.float16, np.int64):
        yield (
            f"moves-{np.dtype(dtype)}",
            case(lambda x: Concat(1)(transpose(x, (1, 0)), pad(x, (0, 1), (0, 2), 1)), given(19, 19, dtype=dtype)),
        )
    yield "slice-backward", case(lambda x: narrow(narrow(x, 1, 38, 20, -2), 0, 1, 2, 3), given(5, 40))
    yield "slice-nothing", case(lambda x: narrow(x, 0, 9, 0), given(5, 40))
    yield (
        "slice-dynamic",
        case(lambda t, x: narrow(t, 0, 0, x.shape[0]) + x, fixed(64, 9), given("n", 9), sizes=over(n=[0, 1, 64])),
    )
    yield "reshape-of-a-view", case(lambda x: reshape(transpose(x, (1, 0, 2)), (6, 35)) * 2, given(5, 6, 7))
    yield "reshape-of-a-slice", case(lambda x: reshape(narrow(x, 2, 1, 4), (3, 2, 5, 2, 2)), given(6, 5, 7))
    yield (
        "channel-shuffle",
        case(lambda x: reshape(transpose(reshape(relu(x), (9, 2, 12)), (0, 2, 1)), (9, 24)), given(9, 24)),
    )
    yield "broadcast", case(lambda x: broadcast_to(x, (4, 3, 21)), given(3, 1))
    for axis in range(3):
        yield (
            f"concat-{axis}-of-computed-given-and-repeated",
            case(
                lambda a, b, axis=axis: Concat(axis)(relu(a), b, relu(a), -b),
                given("n", 3, 7),
                given("n", 3, 7),
                sizes=over(n=[0, 1, 4]),
            ),
        )
    yield "concat-within-concat", case(_dense_block, given(1, 5, 5, 8), fixed(3, 3, 8, 8), fixed(3, 3, 16, 8))
    yield (
        "concat-of-a-reshape-that-must-copy",
        case(lambda a, b: Concat(1)(reshape(narrow(a, 0, 1, 6), (4, 6)), b), given(8, 4), given(4, 3)),
    )
    yield "outputs-that-are-inputs-constants-and-repeats", case(lambda x, c: [x, c, -x, -x], given(9), fixed(3))
    yield "an-output-read-again", case(lambda x: [y := relu(x), reshape(y, (6, 4)), y - mean(y, [1])], given(4, 6))
    yield "pad", case(lambda x: pad(x, (1, 0, 2), (0, 3, 17), -1.5), given("n", 2, 5), sizes=over(n=[0, 1, 3]))
    for axis, dtype in itertools.product(range(3), (np.int32, np.int64)):
        indices = given(2, "n", dtype=dtype, values=range(-5, 5))
        yield f"take-{axis}-{dtype.__name__}", case(Take(axis), given(5, 6, 19), indices, sizes=over(n=[0, 1, 9]))
    indices = given(7, dtype=np.int64, values=range(5))
    yield "take-from-a-view", case(lambda x, i: Take(0)(narrow(x, 2, 1, 3), i), given(5, 4, 6), indices)
    yield "take-into-a-concat", case(lambda x, i: Concat(2)(Take(0)(x, i), Take(0)(-x, i)), given(5, 4, 6), indices)


def _dense_block(x: Value, first: Value, second: Value) -> Value:
    joined = Concat(3)(relu(x), relu(same(x, first)))
    return mean(Concat(3)(joined, same(joined, second)), [1, 2])


def ordering_cases() -> Cases:
    """Sorts and scatters, whose results depend on the order of ties and of repeated indices."""
    lengths = over(n=[0, 1, 2, 17, 256, 257, 700])
    for dtype, descending in itertools.product((np.float32, np.float64, np.int8, np.int64, np.uint64), (False, True)):
        operand = given(2, "n", dtype=dtype, values=SPECIALS if np.dtype(dtype).kind == "f" else integer_edges(dtype))
        yield f"sort-{dtype.__name__}-{descending}", case(ArgSort(1, descending), operand, sizes=lengths)
    yield "sort-a-middle-axis", case(ArgSort(1), given(3, 300, 5))
    sizes = over(n=[300], k=[0, 1, 5, 256, 257, 300])
    yield (
        "top-k",
        case(lambda x, k: narrow(ArgSort(0, True)(x), 0, 0, k.shape[0]), given("n", 3), given("k"), sizes=sizes),
    )
    yield (
        "top-k-of-ties",
        case(
            lambda x, k: narrow(ArgSort(1)(x), 1, 0, k.shape[0]),
            given(3, 99, values=(1, 2, 3, 4, 5, 6, 7)),
            given("k"),
            sizes=over(k=[1, 2, 3, 8, 24, 25]),
        ),
    )
    for function in (None, "add", "maximum"):
        operands = given(6, "c"), given(2, "n", dtype=np.int64, values=range(-1, 6)), given(2, "n", "c")
        yield f"scatter-{function}", case(Scatter(function), *operands, sizes=over(n=[0, 1, 9], c=[1, 19, 1025]))
    operands = given(6, 2, 3), given(4, dtype=np.int32, values=range(6)), given(4, 3, 2)
    yield (
        "scatter-into-a-concat-from-a-value-read-again",
        case(lambda x, i, u: Concat(2)(Scatter("add")(y := relu(x), i, transpose(u, (0, 2, 1))), y * 2), *operands),
    )


FAMILIES = (movement_cases, ordering_cases)
