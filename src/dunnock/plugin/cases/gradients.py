"""Functions to differentiate: one for each rule, and each corner of it. Finite differences judge the rules."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dunnock.ir.functions import FUNCTIONS
from dunnock.ir.values import Cast, Value, apply, cast, clip, constant, where
from dunnock.ops.composites.normalization import Softmax, Standardize
from dunnock.ops.primitives.backward import OptimizationBarrier
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import Concat, broadcast_to, narrow, pad, reshape, transpose
from dunnock.ops.primitives.pooling import Pool
from dunnock.ops.primitives.reduction import reduce, reduce_all
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sources import Iota
from dunnock.plugin.cases.edges import GEOMETRIES, conv, over, relu, window
from dunnock.plugin.cases.harness import Case, Cases, case, given
from dunnock.train.autodiff import differentiate
from dunnock.train.gradients import SLOPES

POSITIVE = tuple(np.linspace(0.3, 1.3, 1009))


def functions() -> Cases:
    """The functions whose gradients are tested. Those with a narrow domain are given positive operands."""
    function: Any
    for name in SLOPES.keys() - {"where"}:
        values = POSITIVE if name in ("sqrt", "log", "power", "divide", "tan", "remainder", "fmod") else None
        operands = given(3, 1, 5, values=values), given(4, 1, values=values and tuple(np.add(values, 0.0123)))
        yield name, case(functools.partial(apply, name), *operands[: FUNCTIONS[name].arity])
    yield "where", case(lambda a, b: where(a > 0, a * a, b), given(4, 5), given(5))
    yield "bounds", case(lambda x: relu(x) + clip(x, -0.5, 0.5), given(40))
    yield "a-tie-shares-its-gradient", case(lambda x: apply("maximum", x, x), given(9))
    yield "cast", case(lambda x: Cast(x.dtype)(x) * x, given(5))
    yield "again", case(lambda x: OptimizationBarrier(0)(x) * x, given(5))
    yield "moves", case(lambda x: transpose(reshape(broadcast_to(x, (2, 3, 4)), (3, 4, 2)), (2, 0, 1)), given(3, 1))
    for start, count, step in [(1, 3, 1), (1, 3, 3), (7, 4, -2), (8, 9, -1), (2, 0, 1)]:
        yield f"slice-{start}-{count}-{step}", case(lambda x, s=(start, count, step): narrow(x, 1, *s), given(2, 9, 3))
    yield "concat", case(lambda a, b: Concat(1)(a, b, a), given(2, 3), given(2, 4))
    yield "pad", case(lambda x, fill: pad(x, (1, 0), (2, 3), fill), given(2, 3), given())
    yield "take", case(lambda x: Take(1)(x, constant([[0, -1], [3, 0]])), given(2, 4, 3))
    for function in (None, "add"):
        scatter = Scatter(function)
        yield (
            f"scatter-{function}",
            case(lambda x, u, s=scatter: s(x, constant([2, 0, 2, -1]), u), given(4, 3), given(4, 3)),
        )
    for function in ("add", "multiply", "maximum", "minimum"):
        yield f"reduce-{function}", case(lambda x, f=function: reduce(f, x, [0, 2]), given(2, 3, 4))
    yield "product-with-zeros", case(lambda x: reduce("multiply", x, [1]), given(12, 3, values=(0, 0.5, 2, -1)))
    yield "matmul", case(matmul, given(2, "m", 5), given(5, 19), sizes=over(m=[1, 7]))
    yield "matmul-broadcast", case(matmul, given(2, 1, 3, 5), given(3, 5, 4))
    yield "softmax", case(Softmax(1), given(2, 5, 3))
    yield "standardize", case(Standardize((1, 2), 1e-3), given(2, 5, 3))
    for name, geometry in GEOMETRIES.items():
        image = given("n", 7, 6, 4)
        yield f"conv-{name}", case(functools.partial(conv, **geometry), image, given(3, 2, 4, 5), sizes=over(n=[2]))
        if name != "pads-wider-than-the-window":
            for function in ("add", "maximum"):
                yield f"pool-{function}-{name}", case(Pool(function, window(3, 3, **geometry)), given(2, 7, 6, 3))
    for groups, depth, filters in [(2, 3, 4), (6, 1, 6), (6, 1, 12)]:
        grouped = functools.partial(conv, groups=groups, stride=2, pads=(1, 1))
        yield f"conv-{groups}-groups-{filters}", case(grouped, given(2, 5, 6, 6), given(3, 3, depth, filters))
    yield "conv-1d", case(functools.partial(conv, stride=2), given(2, 9, 3), given(3, 3, 17))
    yield "conv-3d", case(functools.partial(conv, pads=(1, 0)), given(1, 3, 4, 3, 2), given(2, 2, 2, 2, 3))


FUNCTION_CASES = dict(sorted(functions()))


def weighted_sum(y: Value) -> Value:
    """Unequal weights, so that a gradient in the wrong place shows."""
    return reduce_all("add", apply("sin", y * 0.7 + _places(y)))


def _places(y: Value) -> Value:
    return reshape(cast(apply("remainder", Iota(y.type.size)(), 11), y.dtype), y.shape)


def gradients_of(build: Callable[..., Value]) -> Callable[..., list[Value]]:
    def backward(*operands: Value) -> list[Value]:
        found = differentiate(weighted_sum(build(*operands)), operands)
        return [found[operand] for operand in operands]

    return backward


def _backward(each: Case) -> Case:
    return case(gradients_of(each.build), *each.operands, sizes=each.sizes, tolerance=2e-4, least_scale=0.1)


# Wide enough for Winograd's method, and for several tiles.
_LARGE = {
    f"conv-of-{channels}-by-{filters}-stride-{stride}": case(
        lambda x, w, stride=stride: conv(x, w / 30, stride=stride, pads=(1, 1)),
        given("n", 13, 10, channels),
        given(3, 3, channels, filters),
        sizes=over(n=[1, 3]),
    )
    for channels, filters, stride in [(3, 33, 2), (64, 80, 1), (17, 64, 2)]
}
BACKWARD_CASES = {
    name: _backward(each)
    for name, each in (FUNCTION_CASES | _LARGE).items()
    if name.startswith(("conv", "pool", "matmul", "take", "scatter", "softmax", "standardize"))
}
"""Those whose gradients need kernels of their own."""
