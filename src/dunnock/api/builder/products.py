"""Matrix products and convolutions."""

from __future__ import annotations

from typing import Unpack

from dunnock.api.builder.call import Call, Stored
from dunnock.api.builder.core import Core
from dunnock.api.builder.tensor import Integers, Operand, Result, Tensor
from dunnock.api.builder.windows import Layout, Padding, window_of
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.rules import NUMERIC
from dunnock.ir.types import INT32, Quantization, kind_of
from dunnock.ir.values import Value, cast, constant
from dunnock.ops.composites.integer_gemm import IntegerGemm
from dunnock.ops.composites.quantization import Dequantize, of_sums
from dunnock.ops.functions.transposed_convolution import transposed_conv
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul, matmul
from dunnock.ops.primitives.movement import move_axis, reshape, transpose
from dunnock.ops.window import with_padding


def _quantization(x: Operand) -> Quantization | None:
    return x.quantization if isinstance(x, Tensor) else None


def bias_of(
    call: Call, bias: Operand | None, like: Value, count: Dim, x: Operand, weights: Operand, axis: int
) -> Value | None:
    """Plain int32 has the scale of the sums. `axis` is where `weights` has its outputs."""
    if bias is None:
        return None
    held, factors = call.stored(bias, "bias"), (_quantization(x), _quantization(weights))
    if held.value.dtype != INT32 or (held.quantization is None and None in factors):
        return call.shaped(call.parameter(bias, "bias", like), [count], "bias")
    value, quantization = call.shaped(held.value, [count], "bias"), held.quantization
    if quantization is None:
        assert factors[0] is not None and factors[1] is not None
        if factors[0].axis is not None or factors[1].axis not in (None, axis):
            call.refuse("its sums have no single scale for the bias to take", "give the bias a quantization")
            return None
        quantization = of_sums(factors[0], factors[1])
    elif any(call.integers("", quantization.zero_point)):
        call.refuse(f"a 32-bit bias must have the zero point 0, but has {quantization.zero_point}")
    return cast(Dequantize(quantization)(value), like.dtype)


def _filters(call: Call, weights: Operand, x: Value) -> Value:
    value = call.weights(weights, x, rank=x.rank)
    if not call.is_guessing and (not dims.is_static(value.shape) or 0 in value.shape):
        call.refuse(f"weights must have a fixed shape, and not be empty, but are {value.type}", spoils_shapes=True)
    return value


def _window_sizes(shape: dims.Shape) -> list[int]:
    return [extent if isinstance(extent, int) else 1 for extent in shape[1:-1]]


def _with_channels(call: Call, x: Value, channels: Dim) -> Value:
    if not call.is_guessing and dims.equal(x.shape[-1], channels) == 0:
        call.refuse(f"its weights expect {channels} channels, but x has {x.shape[-1]}")
        return call.stand_in(x.dtype, (*x.shape[:-1], channels))
    return call.shaped(x, (*x.shape[:-1], channels), "x")


def _groups(call: Call, groups: int, filters: Dim) -> int:
    count = call.integer("groups", groups, 1)
    if isinstance(filters, int) and filters % count:
        call.refuse(f"its {filters} filters do not divide into {count} groups", spoils_shapes=True)
    return count


def _plus(value: Value, bias: Value | None) -> Value:
    return value if bias is None else value + bias


class Products(Core):
    def matmul(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        """As in NumPy. `x2` may be quantised where `x1` is not."""
        with self._call("matmul", result) as call:
            held = [call.stored(x, role, min_rank=1) for role, x in (("x1", x1), ("x2", x2))]
            if held[0].quantization is None and kind_of(held[0].value.dtype) == "f" and held[1].quantization:
                left = call.floating(x1, "x1")
                right = call.weights(x2, left, role="x2")
            else:
                left, right = call.alike(NUMERIC, x1=x1, x2=x2)
            depth = left.shape[-1]
            if dims.equal(depth, rows := right.shape[-min(right.rank, 2)]) == 0:
                call.refuse(f"x1 is {held[0]}, with {depth} columns, but x2 is {held[1]}, with {rows} rows")
                left = call.stand_in(left.dtype, (*left.shape[:-1], rows))
            return call.finish(matmul(left, right))

    def integer_matmul(self, x1: Operand, x2: Operand, /, *, name: str | None = None) -> Tensor:
        """The exact int32 sums of two 8-bit matrices less their zero points, with the product of their scales.

        `x2` may have a scale for each column.
        """
        with self._call("integer_matmul", {"name": name}) as call:
            left, right = call.stored(x1, "x1", min_rank=2), call.stored(x2, "x2", min_rank=2)
            for role, x, axes in (("x1", left, [None]), ("x2", right, [None, right.value.rank - 1])):
                if x.value.dtype.name not in ("int8", "uint8"):
                    call.refuse(f"{role} must be int8 or uint8, but is {x}", spoils_shapes=True)
                if x.quantization is not None and x.quantization.axis not in axes:
                    call.refuse(f"the scales of {role} cannot run along axis {x.quantization.axis}", spoils_shapes=True)
            factors = [x.quantization or Quantization(scale=1.0) for x in (left, right)]
            zero_points = (constant(factor.zero_point, INT32) for factor in factors)
            sums = IntegerGemm(MatMul())(left.value, right.value, *zero_points)
            if left.quantization is None and right.quantization is None:
                return call.give(Stored(sums))[0]
            meaning = Quantization(scale=of_sums(*factors).scale, axis=-1)
            return call.give(Stored(sums, call.quantization(meaning, INT32, sums.shape)))[0]

    def linear(self, x: Operand, weights: Operand, bias: Operand | None = None, /, **result: Unpack[Result]) -> Tensor:
        """A fully connected layer on the last axis. `weights` is [outputs, inputs]."""
        with self._call("linear", result) as call:
            value = call.floating(x, min_rank=1)
            matrix = call.weights(weights, value, rank=2)
            offsets = bias_of(call, bias, value, matrix.shape[0], x, weights, 0)
            value = _with_channels(call, value, matrix.shape[1])
            rows = value if value.rank > 1 else reshape(value, [1, *value.shape])
            sums = _plus(MatMul()(rows, transpose(matrix, (1, 0))), offsets)
            return call.finish(reshape(sums, [*value.shape[:-1], matrix.shape[0]]))

    def conv(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        /,
        *,
        strides: Integers = 1,
        padding: Padding = "valid",
        dilations: Integers = 1,
        groups: int = 1,
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """`x` is [batch, *space, channels], of any rank, and `weights` [outputs, *window, channels / groups].

        With `channels_first`, both have their channels on axis 1.
        """
        with self._call("conv", result) as call:
            layout = Layout(call, channels_first)
            image = layout.inward(call.floating(x, min_rank=3))
            filters = layout.inward(_filters(call, weights, image))
            count = _groups(call, groups, filters.shape[0])
            offsets = bias_of(call, bias, image, filters.shape[0], x, weights, 0)
            image = _with_channels(call, image, filters.shape[-1] * count)
            window = window_of(call, _window_sizes(filters.shape), image.shape[1:-1], strides, padding, dilations)
            return call.finish(layout.outward(_plus(Conv(window, count)(image, move_axis(filters, 0, -1)), offsets)))

    def depthwise_conv(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        /,
        *,
        strides: Integers = 1,
        padding: Padding = "valid",
        dilations: Integers = 1,
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """`weights` is [1, *window, channels * multiplier] in either layout."""
        with self._call("depthwise_conv", result) as call:
            layout = Layout(call, channels_first)
            image = layout.inward(call.floating(x, min_rank=3))
            filters = _filters(call, weights, image)
            filters = call.shaped(filters, (1, *filters.shape[1:]), "weights")
            offsets = bias_of(call, bias, image, filters.shape[-1], x, weights, image.rank - 1)
            window = window_of(call, _window_sizes(filters.shape), image.shape[1:-1], strides, padding, dilations)
            if not isinstance(channels := image.shape[-1], int) or not channels:
                if not call.is_guessing:
                    call.refuse(f"x must have a fixed number of channels, but has {channels}", spoils_shapes=True)
                channels = 1
            conv = Conv(window, _groups(call, channels, filters.shape[-1]))
            return call.finish(layout.outward(_plus(conv(image, move_axis(filters, 0, -2)), offsets)))

    def conv_transpose(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        /,
        *,
        strides: Integers = 1,
        padding: Padding = "valid",
        dilations: Integers = 1,
        output_padding: Integers = 0,
        groups: int = 1,
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """`weights` is laid out as for `conv`, outputs first. `padding` is cut from the result.

        "same" leaves `strides` positions for each of the input's. `output_padding` lengthens the end.
        """
        with self._call("conv_transpose", result) as call:
            layout = Layout(call, channels_first)
            image = layout.inward(call.floating(x, min_rank=3))
            filters = layout.inward(_filters(call, weights, image))
            (outputs, *sizes, depth), space = filters.shape, image.shape[1:-1]
            count = _groups(call, groups, outputs)
            offsets = bias_of(call, bias, image, outputs, x, weights, 0)
            image = _with_channels(call, image, depth * count)
            is_same = isinstance(padding, str) and padding == "same"
            window = window_of(call, _window_sizes(filters.shape), space, strides, 0 if is_same else padding, dilations)
            if is_same:
                window = tuple(with_padding(axis, axis.span - axis.stride) for axis in window)
            lengths = [
                more + (n * axis.stride if is_same else (n - 1) * axis.stride + axis.span - axis.before - axis.after)
                for axis, n, more in zip(window, space, call.integers("output_padding", output_padding, len(space), 0))
            ]
            if count > 1:
                grouped = move_axis(reshape(filters, [count, outputs // count, *sizes, depth]), -1, 1)
                filters = reshape(grouped, [count * depth, outputs // count, *sizes])
            else:
                filters = move_axis(filters, -1, 0)
            return call.finish(layout.outward(_plus(transposed_conv(image, filters, window, lengths, count), offsets)))
