"""The scale and the zero point that a quantised operator is given as inputs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.rules import check_kind, invalid, mismatch, normalize_axis, with_extent
from dunnock.ir.types import (
    FLOAT32,
    INT64,
    SMALL_FLOAT,
    SMALL_INTEGER,
    Array,
    DType,
    Quantization,
    kind_of,
    range_of,
    widened_dtype,
)
from dunnock.ir.values import Value, cast, clip, constant
from dunnock.ops.composites.quantization import Dequantize, Quantize, centered, saturate
from dunnock.ops.functions.small_types import stored_as
from dunnock.ops.primitives.movement import along, broadcast_to, narrow, reshape, unsqueeze

_STORED_KINDS = "iu" + SMALL_INTEGER + SMALL_FLOAT


def spread(numbers: Value, x: Value, axis: int | None, block: int = 0) -> Value:
    """Shape scales or zero points to broadcast against `x`. Without an axis there must be only one."""
    if numbers.type.size == 1:
        return reshape(numbers, ())
    if axis is None:
        raise invalid(f"{x.type} takes one scale and one zero point, but is given {numbers.type}")
    axis = normalize_axis(axis, x.rank)
    extent = x.shape[axis]
    if block > 0:
        blocks = with_extent(x.shape, axis, dims.ceil_div(extent, block))
        if numbers.rank != x.rank or 0 in map(dims.equal, numbers.shape, blocks):
            raise mismatch(f"{x.type} in blocks of {block} needs {list(blocks)} scales, but has {numbers.type}")
        repeated = broadcast_to(unsqueeze(numbers, [axis + 1]), with_extent(blocks, axis, blocks[axis], block))
        return narrow(reshape(repeated, with_extent(blocks, axis, blocks[axis] * block)), axis, 0, extent)
    if numbers.rank == 1 and dims.equal(numbers.shape[0], extent) != 0:
        return along(reshape(numbers, [extent]), axis, x.rank)
    if numbers.rank == x.rank > 1 and axis >= x.rank - 2:
        # A stack of matrices has a number for each row, or each column, of each matrix.
        stacked = with_extent(x.shape, x.rank - 1 if axis == x.rank - 2 else x.rank - 2, 1)
        if 0 not in map(dims.equal, numbers.shape, stacked):
            return reshape(numbers, stacked)
    raise mismatch(f"its scales or zero points, {numbers.type}, do not fit axis {axis} of {x.type}")


@dataclass(frozen=True)
class Scaling:
    """`scale` is float32. `numbers` holds the scales and the zero points, where both are constant."""

    scale: Value
    zero_point: Value | None
    axis: int | None = None
    numbers: tuple[Array, Array] | None = None
    block: int = 0
    saturates: bool = True
    """Whether a small float is kept within its finite range. An integer always is."""

    @property
    def is_fixed(self) -> bool:
        """Whether a `Quantization` can say it."""
        if self.numbers is None or not all(0 <= scale < math.inf for scale in self.numbers[0].flat):
            return False
        return all(part.size == 1 or (part.ndim == 1 and part.size and not self.block) for part in self.numbers)

    def dtype_or(self, default: DType) -> DType:
        return default if self.zero_point is None else self.zero_point.dtype

    def times(self, other: Scaling, axis: int) -> Scaling:
        """That of the int32 sums of a product, and so of its bias."""
        if self.numbers is None or other.numbers is None:
            return Scaling(self.scale * other.scale, None, axis)
        scale = np.asarray(self.numbers[0] * other.numbers[0])
        return Scaling(constant(scale), None, axis, (scale, np.zeros((), INT64)))

    def dequantize(self, x: Value) -> Value:
        check_kind(_STORED_KINDS, **{"a quantised input": x.type})
        if self.dtype_or(x.dtype) != x.dtype:
            raise invalid(f"the zero point of {x.type} must be of the same type, but is {self.dtype_or(x.dtype)}")
        if kind_of(x.dtype) == SMALL_INTEGER:
            return self._widened().dequantize(cast(x, widened_dtype(x.dtype)))
        if self.is_fixed and kind_of(x.dtype) != SMALL_FLOAT:
            return Dequantize(self._quantization(x))(x)
        offsets = cast(x, FLOAT32) if self.zero_point is None else centered(x, self._spread(self.zero_point, x))
        return offsets * self._spread(self.scale, x)

    def quantize(self, x: Value, dtype: DType, precision: DType = FLOAT32) -> Value:
        if kind_of(dtype) not in _STORED_KINDS or kind_of(precision) != "f":
            raise invalid(f"it must divide in floating point and give a quantised type, not {precision} and {dtype}")
        if kind_of(dtype) == SMALL_INTEGER:
            return cast(clip(self._widened().quantize(x, widened_dtype(dtype), precision), *range_of(dtype)), dtype)
        if self.is_fixed and precision == FLOAT32 and kind_of(dtype) != SMALL_FLOAT:
            return Quantize(dtype, self._quantization(x))(cast(x, FLOAT32))
        steps = cast(x, precision) / cast(self._spread(self.scale, x), precision)
        return self.round(cast(steps, widened_dtype(precision)), dtype)

    def round(self, steps: Value, dtype: DType) -> Value:
        """Store numbers that are already divided by the scale."""
        if kind_of(dtype) == SMALL_FLOAT:
            if self.zero_point is not None:
                steps = steps + cast(self._spread(self.zero_point, steps), steps.dtype)
            return stored_as(steps, dtype, saturates=self.saturates)
        offset = constant(0, dtype) if self.zero_point is None else self._spread(self.zero_point, steps)
        return saturate(steps, offset, dtype)

    def _widened(self) -> Scaling:
        """For integers of 2 and 4 bits, which are worked on as bytes."""
        zero_point = self.zero_point
        return (
            self if zero_point is None else replace(self, zero_point=cast(zero_point, widened_dtype(zero_point.dtype)))
        )

    def _spread(self, numbers: Value, x: Value) -> Value:
        return spread(numbers, x, self.axis, self.block)

    def _quantization(self, x: Value) -> Quantization:
        assert self.numbers is not None
        scales, zero_points = (part.ravel().tolist() for part in self.numbers)
        if len(scales) == len(zero_points) == 1:
            return Quantization(scale=scales[0], zero_point=zero_points[0])
        if self.axis is None:
            raise invalid(f"{x.type} takes one scale and one zero point, but has {len(scales)} and {len(zero_points)}")
        count = max(len(scales), len(zero_points))
        scale, zero_point = (tuple(part * count if len(part) == 1 else part) for part in (scales, zero_points))
        return Quantization(scale=scale, zero_point=zero_point, axis=normalize_axis(self.axis, x.rank))


def read_scaling(node: Node, index: int, axis: int | None = None, *, zero_index: int | None = None) -> Scaling:
    """The scale at `index`, with the zero point, which by default comes next."""
    scale, zero_point = node.input(index), node.optional(index + 1 if zero_index is None else zero_index)
    check_kind("f" + SMALL_FLOAT, **{"its scale": scale.type})
    if zero_point is not None:
        check_kind(_STORED_KINDS, **{"its zero point": zero_point.type})
    scales = node.constant_data(scale)
    zero_points = np.zeros((), INT64) if zero_point is None else node.constant_data(zero_point)
    numbers = None
    if scales is not None and zero_points is not None:
        numbers = scales.astype(FLOAT32), zero_points.astype(widened_dtype(zero_points.dtype))
    return Scaling(cast(scale, FLOAT32), zero_point, axis, numbers)
