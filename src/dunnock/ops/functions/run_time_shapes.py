"""Slices and reshapes whose numbers may be left to a run, which then works out the size of the result."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.values import Value, apply, clip, where
from dunnock.ops.data_sizes import DataSizes, Integer, scalar
from dunnock.ops.functions.rearranging import slice_as_numpy, slice_axis
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import narrow
from dunnock.ops.primitives.sources import Iota


def from_front(position: Integer, extent: Dim) -> Value:
    """A negative position counts from the end."""
    given = scalar(position)
    return where(given < 0, given + extent, given)


def sliced(
    x: Value, axis: int, start: Integer, end: Integer, step: int, sizes: DataSizes, *, as_numpy: bool = False
) -> Value:
    """As `slice_axis`, or `slice_as_numpy`. The axis bounds the length of the result."""
    extent = x.shape[axis]
    if (start, step) == (0, 1) and sizes.is_within(end, extent):  # It keeps one name wherever it is used.
        return narrow(x, axis, 0, sizes.size(end, extent))
    if not isinstance(start, Value) and not isinstance(end, Value):
        return (slice_as_numpy if as_numpy else slice_axis)(x, axis, start, end, step)
    low, high = (0, extent) if step > 0 else (-1, extent - 1)
    first = clip(from_front(start, extent), low if as_numpy else 0, high)
    last = clip(from_front(end, extent), low, high)
    distance = last - first if step > 0 else first - last
    stride = min(abs(step), dims.LARGEST_SYMBOL)
    count = sizes.at_least_zero((distance + (stride - 1)) / stride, dims.ceil_div(extent, stride))
    if (known := sizes.known(first)) is not None and stride == step == 1:
        return narrow(x, axis, known.item(), count)
    return Take(axis)(x, Iota(count)() * step + first)


def stated_shape(x: Value, stated: Sequence[Integer], sizes: DataSizes, *, copies_zeros: bool) -> list[Dim]:
    """A shape for `x`. Where a run gives -1, that is whatever is left, and a 0 may copy the extent of `x`."""
    shape = [
        _copied(number, x.shape[axis], sizes) if copies_zeros and axis < x.rank else number
        for axis, number in enumerate(stated)
    ]
    others = [number for number in shape if not isinstance(number, Value)]
    bound = None
    if len(others) == len(shape) - 1 and all(dims.at_least(extent, 1) == 1 for extent in others):
        bound = dims.floor_div(x.type.size, dims.product(others))

    def extent(number: Integer) -> Dim:
        if isinstance(number, Value) and not sizes.interval(number).starts_from(0):
            rest = apply("maximum", -functools.reduce(Value.__mul__, map(scalar, shape)), 1)
            number = where(apply("equal", number, -1), scalar(x.type.size) / rest, number)
        return sizes.size(number, bound)

    return list(map(extent, shape))


def _copied(number: Integer, old: Dim, sizes: DataSizes) -> Integer:
    if not isinstance(number, Value):
        return old if number == 0 else number
    return number if sizes.interval(number).starts_from(1) else where(apply("equal", number, 0), scalar(old), number)
