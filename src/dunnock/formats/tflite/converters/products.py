"""Convolutions and matrix products."""

from __future__ import annotations

import numpy as np

from dunnock.formats.tflite.converters.activations import activated
from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.converters.windows import window_of
from dunnock.formats.tflite.file import Tensor
from dunnock.formats.tflite.node import Node
from dunnock.ir import dims
from dunnock.ir.rules import invalid, mismatch
from dunnock.ir.types import INT32, UINT8, Quantization
from dunnock.ir.values import Value, cast, constant
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.composites.integer_gemm import IntegerGemm
from dunnock.ops.composites.quantization import Dequantize, of_sums
from dunnock.ops.composites.shape_assertions import expect
from dunnock.ops.functions.rearranging import reshape_open
from dunnock.ops.functions.transposed_convolution import transposed_conv
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import move_axis, reshape, transpose


def real_bias(node: Node, index: int, factor: Quantization | None, weights: Quantization | None) -> Value:
    """LiteRT adds an integer bias to the sums as it is, so it has their scale, whatever the file says."""
    bias = node.stored(index)
    bias = reshape(bias, [bias.type.size])
    if bias.dtype.kind == "f":
        return cast(bias, node.output.dtype) if node.output.dtype.kind == "f" else bias
    if factor is None or weights is None or factor.axis is not None:
        raise invalid(f"its bias is {bias.dtype}, which needs quantised weights, and an input with one scale")
    return Dequantize(of_sums(factor, weights))(bias)


def _finish(node: Node, sums: Value, x_index: int = 0, bias_index: int = 2) -> Value:
    node.ignore("quantized_bias_type", "asymmetric_quantize_inputs")  # How LiteRT holds what is real here.
    if node.has(bias_index):
        bias = real_bias(node, bias_index, node.tensor(x_index).quantization, node.tensor(1).quantization)
        if bias.shape != sums.shape[-1:]:
            raise invalid(f"its bias is {bias.type}, but it has {sums.shape[-1]} filters")
        sums = sums + bias
    return activated(node, sums)


def _weights(node: Node, rank: int) -> tuple[Value, tuple[int, ...]]:
    weights = node.weights(1, rank=rank)
    shape = tuple(extent for extent in weights.shape if isinstance(extent, int) and extent > 0)
    if len(shape) != rank:
        raise invalid(f"its weights must have {rank} fixed extents, but are {weights.type}")
    return weights, shape


def _channels(x: Value) -> int:
    if not isinstance(channels := x.shape[-1], int) or not channels:
        raise invalid(f"its input must have a fixed number of channels, but is {x.type}")
    return channels


@converts("CONV_2D")
def _conv_2d(node: Node) -> Value:
    x = node.floating(rank=4)
    weights, (_, *sizes, depth) = _weights(node, 4)
    conv = Conv(window_of(node, sizes, x.shape[1:]), max(_channels(x) // depth, 1))
    return _finish(node, conv(x, move_axis(weights, 0, -1)))


@converts("DEPTHWISE_CONV_2D")
def _depthwise_conv_2d(node: Node) -> Value:
    node.ignore("depth_multiplier")  # LiteRT too works it out from the weights.
    x = node.floating(rank=4)
    weights, (_, *sizes, _) = _weights(node, 4)
    return _finish(node, Conv(window_of(node, sizes, x.shape[1:]), _channels(x))(x, move_axis(weights, 0, 2)))


@converts("CONV_3D")
def _conv_3d(node: Node) -> Value:
    x = node.floating(rank=5)
    weights, shape = _weights(node, 5)
    return _finish(node, Conv(window_of(node, shape[:3], x.shape[1:]))(x, weights))


@converts("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def _transposed(node: Node) -> Value:
    order = (3, 0, 1, 2) if node.operator == "TRANSPOSE_CONV" else (4, 3, 0, 1, 2)
    x = node.floating(2, rank=len(order))
    weights, shape = _weights(node, x.rank)
    batch, *lengths, filters = node.extents(0, "output shape", x.rank)
    window = window_of(node, [shape[axis] for axis in order[2:]], tuple(lengths))
    # LiteRT's rule: the forward convolution of the result must have the input's size.
    fitting = [axis.positions(length) for axis, length in zip(window, lengths)]
    x = expect(
        x,
        dims.product(map(dims.equal, x.shape[1:-1], fitting)),
        f"its output shape {[batch, *lengths, filters]} needs an input of the size {fitting}, not {{}}",
    )
    if dims.is_static(fitting):  # Unlike the rule, this reaches a saved file.
        x = reshape(x, [x.shape[0], *fitting, x.shape[-1]])
    result = transposed_conv(x, transpose(weights, order), window, lengths)
    if dims.equal(batch, x.shape[0]) == 0 or dims.equal(filters, result.shape[-1]) == 0:
        raise mismatch(f"its output shape is {[batch, *lengths, filters]}, but its result is {result.type}")
    return _finish(node, result, x_index=2, bias_index=3)


@converts("FULLY_CONNECTED")
def _fully_connected(node: Node) -> Value:
    node.choice("weights_format", ("DEFAULT",))
    x = node.floating(min_rank=1)
    is_blockwise = node.has(1) and node.tensor(1).block_size > 0
    weights = node.stored_weights(1, rank=2) if is_blockwise else node.weights(1, rank=2)
    if not node.option("keep_num_dims"):
        x = reshape_open(x, [-1, weights.shape[1]])
    rows = x if x.rank > 1 else reshape(x, [1, *x.shape])
    sums = _by_blocks(rows, node.tensor(1)) if is_blockwise else MatMul()(rows, transpose(weights, (1, 0)))
    return reshape(_finish(node, sums), [*x.shape[:-1], weights.shape[0]])


def _by_blocks(rows: Value, weights: Tensor) -> Value:
    """LiteRT quantises the activations too."""
    assert weights.data is not None and weights.block_scales is not None
    bits = 4 if -8 <= weights.data.min(initial=0) <= weights.data.max(initial=0) < 8 else 8
    zero_point = np.full((1, 1), 2 ** (bits - 1), UINT8)
    levels = weights.data.view(UINT8) + zero_point
    packed = levels[:, ::2] | levels[:, 1::2] << 4 if bits == 4 else levels
    operands = constant(packed), constant(weights.block_scales, rows.dtype), constant(zero_point)
    return BlockMatMul(weights.block_size, bits, may_quantize=True)(
        reshape(rows, (*rows.shape[:-1], weights.shape[1])), *operands
    )


@converts("BATCH_MATMUL")
def _batch_matmul(node: Node) -> Value:
    node.ignore("asymmetric_quantize_inputs")
    gives_sums = node.output.dtype == INT32  # Those of the stored values: LiteRT takes off no zero points.
    operands = ((node.stored if gives_sums else node.floating)(index, min_rank=2) for index in (0, 1))
    a, b = (move_axis(x, -1, -2) if node.option(name) else x for x, name in zip(operands, ("adj_x", "adj_y")))
    return IntegerGemm(MatMul())(a, b, *[constant(0, INT32)] * 2) if gives_sums else MatMul()(a, b)
