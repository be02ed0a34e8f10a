"""Determinants, by Gaussian elimination with row pivoting."""

from __future__ import annotations

from dunnock.ir.values import Value, apply, as_value, where
from dunnock.ops.functions.gathering import take_along
from dunnock.ops.primitives.movement import along, broadcast_to, narrow
from dunnock.ops.primitives.reduction import ArgExtreme
from dunnock.ops.primitives.sources import Iota


def determinant(x: Value) -> Value:
    """From [matrix, n, n], with n fixed, to [matrix, 1, 1]. Each round eliminates one row and one column."""
    count, order, _ = x.shape
    assert isinstance(order, int)
    result = broadcast_to(as_value(1, x.dtype), (count, 1, 1))
    for rest in reversed(range(order)):
        best = ArgExtreme("maximum", 1)(apply("abs", narrow(x, 2, 0, 1)))
        pivot_row = take_along(x, broadcast_to(best, (count, 1, rest + 1)), 1)
        pivot = narrow(pivot_row, 2, 0, 1)
        result = result * where(best > 0, -pivot, pivot)
        if rest:
            is_swapped = apply("equal", along(Iota(rest)() + 1, 1, 3), best)
            others = where(is_swapped, narrow(x, 1, 0, 1), narrow(x, 1, 1, rest))
            factors = narrow(others, 2, 0, 1) / where(apply("equal", pivot, 0), 1, pivot)
            x = narrow(others, 2, 1, rest) - factors * narrow(pivot_row, 2, 1, rest)
    return result
