"""Formulas and casts."""

from __future__ import annotations

import functools

import numpy as np

from dunnock.ir.functions import FUNCTIONS
from dunnock.ir.types import FLOAT32, dtype_named
from dunnock.ir.values import apply, cast, clip, extents, where
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.sources import Iota
from dunnock.plugin.cases.edges import (
    INTEGER_TYPES,
    SPECIALS,
    VECTOR_EDGES,
    integer_edges,
    over,
    relu,
)
from dunnock.plugin.cases.harness import Cases, Tensor, case, given


def elementwise_cases() -> Cases:
    """Every function and cast on the edge values of its types, then lengths and broadcasts round a vector's edge."""
    for name, function in FUNCTIONS.items():
        if name == "where":
            continue
        build = functools.partial(apply, name)
        if "f" in function.kinds:
            yield f"{name}-of-specials", case(build, *[given(999, values=SPECIALS)] * function.arity, tolerance=1e-6)
            yield f"{name}-float64", case(build, *[given(37, dtype=np.float64)] * function.arity, tolerance=1e-14)
    exact = [name for name, f in FUNCTIONS.items() if "i" in f.kinds and name not in ("where", "power")]
    for dtype in INTEGER_TYPES:
        operands = [given(333, dtype=dtype, values=integer_edges(dtype))] * 2
        yield (
            f"all-functions-{dtype.__name__}",
            case(lambda *xs: [apply(name, *xs[: FUNCTIONS[name].arity]) for name in exact], *operands),
        )
    logical = [name for name, function in FUNCTIONS.items() if "b" in function.kinds and name != "where"]
    flags = given(67, dtype=bool)
    yield "logic", case(lambda *xs: [apply(name, *xs[: FUNCTIONS[name].arity]) for name in logical], flags, flags)
    types = [np.dtype(dtype) for dtype in (bool, np.float32, np.float64, *INTEGER_TYPES)]
    for source in types:
        values = {"f": (*SPECIALS, 127.5, -128.5, 2.0**31, -(2.0**31), 2.0**63), "b": None}.get(source.kind, ())
        operand = given(131, dtype=source, values=integer_edges(source) if values == () else values)
        yield f"cast-from-{source}", case(lambda x: [cast(x, dtype) for dtype in types], operand, tolerance=0)
    yield "clip-keeps-nan", case(lambda x: clip(x, 0, 6), given(99, values=SPECIALS), tolerance=0)
    yield "where", case(lambda c, a, b: where(c, a, b), given(5, 1, dtype=bool), given(19), given(3, 1, 1))
    lengths = over(n=[*VECTOR_EDGES, 2047, 2048, 2049, 70001])
    yield "any-length", case(lambda a, b: relu(a * b + 1), given("n"), given("n"), sizes=lengths)
    yield "any-length-of-bytes", case(lambda a: a + a, given("n", dtype=np.uint8), sizes=lengths)
    for size in (1, 3, 5, 15, 17, 2049):
        yield f"rows-of-{size}", case(lambda a, b, c: a * b - c, given(3, size), given(size), given(3, 1))
    yield "scalars", case(lambda a, b: a / b, given(), given())
    pairs = [{"m": m, "n": n} for m, n in [(1, 1), (1, 21), (21, 1), (21, 21), (0, 1)]]
    yield "a-dynamic-extent-may-be-1", case(lambda a, b: a - b, given("m", "m"), given("n"), sizes=pairs)
    yield "a-long-formula", case(lambda x: functools.reduce(lambda y, n: y * 0.9 + x * n, range(40), x), given(50))
    yield "counting", case(lambda x: x + cast(Iota(x.shape[0])(), FLOAT32), given("n"), sizes=lengths)
    yield (
        "sizes-as-numbers",
        case(lambda x: [x * x.shape[0], extents(x.shape, (2,))], given("n", 3), sizes=over(n=[0, 5])),
    )


def half_cases() -> Cases:
    halves = [dtype_named("float16"), dtype_named("bfloat16")]
    others = [np.dtype(dtype) for dtype in (bool, np.float32, np.float64, *INTEGER_TYPES)]
    edges = (*SPECIALS, 257, 259, 2049, 2051, 65519, 65520, 2.0**-25, 3 * 2.0**-25, 2049 + 2.0**-30)
    operands = [
        given(131, dtype=dtype, values=integer_edges(dtype) if dtype.kind in "iu" else edges) for dtype in others
    ]
    for half in halves:
        yield (
            f"cast-to-{half}",
            case(lambda *xs, half=half: [cast(cast(x, half), FLOAT32) for x in xs], *operands, tolerance=0),
        )
        x = given(131, dtype=half, values=(np.nan, np.inf, -np.inf, -0.0, 1e-7, -1.5, 127.5, -129, 300, 65504))
        yield f"cast-from-{half}", case(lambda x: [cast(x, dtype) for dtype in others], x, tolerance=0)
        whole = functools.partial(Tensor, dtype=half, values=tuple(range(-40, 41)))
        yield (
            f"product-of-{half}",
            case(
                lambda a, b: relu(matmul(a, b)),
                whole(("m", 9)),
                whole((9, 35), is_constant=True),
                sizes=over(m=[1, 15]),
                tolerance=0,
            ),
        )


FAMILIES = (elementwise_cases, half_cases)
