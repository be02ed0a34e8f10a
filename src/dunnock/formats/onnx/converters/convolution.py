"""Convolution and its transpose."""

from __future__ import annotations

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.converters.windows import (
    auto_pad,
    channels_first,
    channels_last,
    per_axis,
    share_padding,
    sliding_window,
    stated_window,
)
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.rules import invalid
from dunnock.ir.values import Value
from dunnock.ops.composites.shape_assertions import expect
from dunnock.ops.functions.transposed_convolution import transposed_conv
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.movement import reshape, transpose
from dunnock.ops.window import Window


def _operands(node: Node) -> tuple[Value, Value, tuple[int, ...]]:
    """The input, the weights and the weights' shape."""
    x, weights = node.floating(min_rank=3), node.input(1)
    shape = tuple(map(node.pin, weights.shape))
    if weights.rank != x.rank or 0 in shape:
        raise invalid(f"for the input {x.type} it needs weights of {x.rank} axes, none empty, but has {weights.type}")
    if (stated := node.integers("kernel_shape", ())) and stated != shape[2:]:
        raise invalid(f"its kernel_shape is {list(stated)}, but its weights are {weights.type}")
    return x, reshape(weights, shape), shape


def _add_bias(node: Node, result: Value) -> Value:
    bias = node.optional(2)
    if bias is None:
        return result
    if bias.rank != 1 or dims.equal(bias.shape[0], result.shape[-1]) == 0:
        raise invalid(f"its bias is {bias.type}, but it has {result.shape[-1]} filters")
    return result + reshape(bias, result.shape[-1:])


@converts("Conv")
def _conv(node: Node) -> Value:
    x, weights, shape = _operands(node)
    conv = Conv(sliding_window(node, shape[2:], x.shape[2:]), node.positive("group", 1))
    return channels_first(_add_bias(node, conv(channels_last(x), transpose(weights, [*range(2, x.rank), 1, 0]))))


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> Value:
    x, weights, (channels, _, *sizes) = _operands(node)
    groups = node.positive("group", 1)
    if channels % groups:
        raise invalid(f"its {channels} channels do not divide into {groups} groups")
    window, lengths = _transposed_geometry(node, sizes, x.shape[2:])
    for axis, extent, length in zip(window, x.shape[2:], lengths) if node.has("output_shape") else ():
        # A smaller output_shape stands for padding. A larger one may add only what the stride would round away.
        longest = (extent - 1) * axis.stride + axis.span + max(axis.stride, axis.dilation) - 1
        x = expect(x, dims.at_least(longest, length), f"its input {{}} is too small for its output_shape {lengths}")
    result = transposed_conv(channels_last(x), weights, window, lengths, groups)
    return channels_first(_add_bias(node, result))


def _transposed_geometry(node: Node, sizes: list[int], space: dims.Shape) -> tuple[Window, list[Dim]]:
    """The window, whose padding is what to cut from the full result, and the result's spatial extents."""
    window, mode = stated_window(node, sizes), auto_pad(node)
    extra = per_axis(node, "output_padding", len(sizes), 0)
    full = [(extent - 1) * axis.stride + axis.span + more for axis, extent, more in zip(window, space, extra)]
    lengths: list[Dim]
    if stated := node.integers("output_shape", ()):
        if len(stated) not in (len(sizes), len(sizes) + 2):
            raise invalid(f"its output_shape must have {len(sizes)} numbers, but is {list(stated)}")
        lengths = list(stated[-len(sizes) :])
    elif mode.startswith("SAME"):
        lengths = [extent * axis.stride for axis, extent in zip(window, space)]
    else:
        return window, [length - axis.before - axis.after for axis, length in zip(window, full)]
    return tuple(share_padding(axis, whole - kept, mode) for axis, whole, kept in zip(window, full, lengths)), lengths
