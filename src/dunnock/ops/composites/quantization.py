"""Between real numbers and the integers that store them.

A quantised operator is written as its float form between `Dequantize` and `Quantize`. `passes.quantized` turns that
into integer arithmetic, the same for every back end.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Sizes
from dunnock.ir.rules import Checker, check_kind, invalid, mismatch
from dunnock.ir.types import FLOAT32, INT64, UINT8, Array, DType, Quantization, TensorType, parameters
from dunnock.ir.values import Composite, Pointwise, Value, apply, cast, clip, constant, where
from dunnock.ops.functions.numerics import round_half_away
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import BroadcastTo, Reshape, Slice, Transpose
from dunnock.ops.primitives.reduction import Combiner, reduce_all


@dataclass(frozen=True)
class Saturate(Pointwise):
    """Round a float32 to the nearest integer, ties to even; add `zero_point`; and keep it from `low` to `high`.

    NaN gives `low`. For results of 8 and 16 bits.
    """

    dtype: DType
    zero_point: int
    low: int
    high: int

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        assert x.dtype == FLOAT32 and self.dtype.itemsize <= 2
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.fmin(np.fmax(np.rint(x) + self.zero_point, self.low), self.high)).astype(self.dtype)


def saturate(x: Value, zero_point: int | Value, dtype: DType) -> Value:
    """Round, shift and clamp to the range of `dtype`."""
    if dtype.itemsize > 2:
        return cast(
            apply("rint", x) + (zero_point if isinstance(zero_point, int) else cast(zero_point, x.dtype)), dtype
        )
    if isinstance(zero_point, Value):
        x, zero_point = apply("rint", x) + cast(zero_point, x.dtype), 0
    limits = np.iinfo(dtype)
    return Saturate(dtype, zero_point, int(limits.min), int(limits.max))(cast(x, FLOAT32))


def _end_of_range(function: Combiner, x: Value) -> Value:
    return apply(function, reduce_all(function, x), 0)


def dynamic_scale(x: Value) -> Value:
    """The scale that spreads the range of `x`, with 0 in it, over uint8. For an input of zeros it is 1."""
    low, high = _end_of_range("minimum", x), _end_of_range("maximum", x)
    return where(apply("equal", low, high), 1, (high - low) / 255)


def dynamic_zero_point(x: Value, scale: Value) -> Value:
    return saturate(0 - _end_of_range("minimum", x) / scale, 0, UINT8)


def _check(check: Checker, quantization: Quantization, x: TensorType) -> None:
    scales, axis = np.ravel(quantization.scale), quantization.axis
    if not scales.size or not 0 <= scales.min() <= scales.max() < math.inf:
        raise invalid("its quantisation scales must be finite and not negative")
    for count in {scales.size, np.size(quantization.zero_point)} - {1}:
        if axis is None or not 0 <= axis < x.rank or check.fails(dims.equal(count, x.shape[axis])):
            raise mismatch(f"it has {count} scales or zero points, which do not fit axis {axis} of {x}")


@dataclass(frozen=True)
class Quantize(Composite):
    """saturate(round(x / scale) + zero_point), in float32. `quantization.axis` must not be negative."""

    dtype: DType
    quantization: Quantization

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        result = TensorType(self.dtype, x.shape, self.quantization)
        if x.dtype != FLOAT32:
            raise invalid(f"its input must be float32, but is {x}")
        check_kind("iu", result=result)
        _check(check, self.quantization, x)
        return result

    def decompose(self, x: Value) -> Value:
        scale, zero_point = parameters(self.quantization, x.rank)
        return saturate(x / constant(scale), constant(zero_point) if zero_point.ndim else int(zero_point), self.dtype)


@dataclass(frozen=True)
class Dequantize(Composite):
    """(x - zero_point) * scale, in float32."""

    quantization: Quantization

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_kind("iu", input=x)
        _check(check, self.quantization, x)
        return TensorType(FLOAT32, x.shape)

    def decompose(self, x: Value) -> Value:
        scale, zero_point = parameters(self.quantization, x.rank)
        return centered(x, zero_point) * constant(scale)


def centered(x: Value, zero_point: Array | Value) -> Value:
    """x - zero_point, as float32."""
    if not isinstance(zero_point, Value) and not zero_point.any():
        return cast(x, FLOAT32)
    exact = FLOAT32 if x.dtype.itemsize <= 2 else INT64
    offset = cast(zero_point, exact) if isinstance(zero_point, Value) else constant(zero_point, exact)
    return cast(cast(x, exact) - offset, FLOAT32)


def fake_quantize(x: Value, least: float, most: float, bits: int) -> Value:
    """Round to one of the levels from `least` to `most`, which are first shifted so that 0 is a level."""
    low, high = np.float32(least), np.float32(most)
    if not (low <= 0 <= high and low < high < np.inf and 1 <= bits <= 24):
        raise invalid(f"it cannot quantise from {low} to {high} in {bits} bits")
    top = 2**bits - 1
    scale = (high - low) / np.float32(top)
    zero_point = min(np.floor(-low / scale + np.float32(0.5)), np.float32(top))
    low, high = -zero_point * scale, (top - zero_point) * scale
    steps = round_half_away((clip(x, float(low), float(high)) - float(low)) * float(1 / scale))
    return steps * float(scale) + float(low)


def of_sums(x: Quantization, weights: Quantization) -> Quantization:
    """What the integer sums of a product mean, and so its bias. Several scales run along axis 0."""
    with np.errstate(all="ignore"):
        scales = (np.asarray(x.scale, FLOAT32) * np.asarray(weights.scale, FLOAT32)).tolist()
    return Quantization(scale=tuple(scales), axis=0) if isinstance(scales, list) else Quantization(scale=scales)


def rounded_to(x: Value, dtype: DType, quantization: Quantization | None) -> Value:
    """What storing real numbers does to them."""
    return x if quantization is None else Dequantize(quantization)(Quantize(dtype, quantization)(x))


def declared_as(value: Value, quantization: Quantization | None) -> Value:
    """The same stored values with another meaning, which the caller must be told."""
    if value.type.quantization == quantization:
        return value
    declared = Value(Reshape(value.shape), (value,), replace(value.type, quantization=quantization), ())
    declared.origins = value.origins
    return declared


def with_axis_moved(quantization: Quantization, move: Value) -> Quantization | None:
    """The parameters of a Transpose's or a Reshape's result, given those of its input."""
    if quantization.axis is None:
        return quantization
    if isinstance(move.op, Transpose):
        return replace(quantization, axis=move.op.order.index(quantization.axis))
    old = move.inputs[0].shape
    place = dims.product(old[: quantization.axis]), old[quantization.axis]
    same = [axis for axis, extent in enumerate(move.shape) if (dims.product(move.shape[:axis]), extent) == place]
    return replace(quantization, axis=same[0]) if same else None


def after_moves(quantization: Quantization, source: Value, result: Value) -> Quantization | None:
    """The parameters of `result`, which moves made from `source`. None if its channels no longer lie on one axis."""
    if quantization.axis is None or result is source:
        return quantization
    before = after_moves(quantization, source, result.inputs[0])
    if before is None or before.axis is None:
        return before
    match result.op:
        case Transpose() | Reshape():
            return with_axis_moved(before, result)
        case Slice(axis) if axis != before.axis:
            return before
        case Slice(_, int(start), int(count), step) if count:
            scales, zero_points = (
                tuple(np.broadcast_to(numbers, Sizes({})(result.inputs[0].shape[before.axis]))[start::step].tolist())
                for numbers in (before.scale, before.zero_point)
            )
            if count == 1:
                return Quantization(scale=scales[0], zero_point=zero_points[0])
            return replace(before, scale=scales[:count], zero_point=zero_points[:count])
        case Take(axis) if axis != before.axis:
            return before if axis > before.axis else replace(before, axis=before.axis + result.inputs[1].rank - 1)
        case BroadcastTo():
            return replace(before, axis=before.axis + result.rank - result.inputs[0].rank)
    return None
