"""Convolutions and matrix products, and the bias and the activation that they take in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tflite

from dunnock.formats.tflite.writer.builtin import Builtin, Stored, builtin, is_builtin, unwritable, writes
from dunnock.formats.tflite.writer.windows import FLAT, padded, padding_of, strides, unpadded
from dunnock.ir import dims
from dunnock.ir.types import FLOAT16, FLOAT32, INT8, INT32, TensorType
from dunnock.ir.values import Value, cast, constant, data_of
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.composites.integer_gemm import IntegerGemm
from dunnock.ops.composites.quantization import Dequantize
from dunnock.ops.constant_folding import ConstantFolder
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Concat, broadcast_to, move_axis, narrow, reshape, transpose, unsqueeze

PRODUCTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_TAKE_A_BIAS = (*PRODUCTS, "CONV_3D")
_TAKE_AN_ACTIVATION = (*_TAKE_A_BIAS, "ADD", "SUB", "MUL")
_MOST_AXES = 5
_EXACT_DEPTH = 2**24 // 255**2
"""So many products of bytes add up exactly in float32."""
_BLOCK_MULTIPLE = 32


def is_fixed(value: Value) -> bool:
    """A constant, or the real numbers that one stands for."""
    return data_of(value.inputs[0] if isinstance(value.op, Dequantize) else value) is not None


def _centered(x: Value, zero_point: Value | int) -> Value:
    return cast(x, FLOAT32) - (cast(zero_point, FLOAT32) if isinstance(zero_point, Value) else zero_point)


def _exact_product(op: Conv | MatMul, x: Value, weights: Value) -> Value:
    """Of floats that hold bytes. No kernel gives 32-bit sums, so it goes in pieces that float32 holds exactly."""
    is_conv = isinstance(op, Conv)
    depth = weights.shape[-2]
    step = _EXACT_DEPTH // dims.product(weights.shape[:-2]) if is_conv else _EXACT_DEPTH
    is_grouped = isinstance(op, Conv) and op.groups > 1
    if not isinstance(depth, int) or not isinstance(step, int) or not step or (is_grouped and depth > step):
        raise unwritable("which has no exact kernel for integer sums of this depth")
    if depth <= step:
        return cast(op(x, weights), INT32)
    pieces = ((start, min(step, depth - start)) for start in range(0, depth, step))
    sums = (op(narrow(x, x.rank - 1, *piece), narrow(weights, weights.rank - 2, *piece)) for piece in pieces)
    return functools.reduce(Value.__add__, (cast(each, INT32) for each in sums))


@writes(IntegerGemm)
def _integer_product(op: IntegerGemm, node: Value, x: Value, weights: Value, x_zero: Value, zero: Value) -> Value:
    return _exact_product(op.product, _centered(x, x_zero), _centered(weights, zero))


def _check_float32(x: Value) -> None:
    if x.dtype != FLOAT32:
        raise unwritable(f"which has no {x.dtype} kernel for it")


@writes(Conv)
def _conv(op: Conv, node: Value, x: Value, weights: Value) -> Value:
    if x.dtype != weights.dtype:
        return _exact_product(replace(op, zero_point=0), _centered(x, op.zero_point), cast(weights, FLOAT32))
    _check_float32(x)
    if len(op.window) == 1:
        return reshape(replace(op, window=(FLAT, *op.window))(unsqueeze(x, [1]), unsqueeze(weights, [0])), node.shape)
    if len(op.window) > 3:
        raise unwritable("whose convolutions slide along at most 3 axes")
    if (padding := padding_of(op.window, x.shape[1:])) is None:
        return replace(op, window=unpadded(op.window))(padded(x, op.window), weights)
    depth, filters = dims.Sizes({}).shape(weights.shape[-2:])
    if len(op.window) == 3 and op.groups > 1:
        each = filters // op.groups
        groups = ((narrow(x, 4, n * depth, depth), narrow(weights, 4, n * each, each)) for n in range(op.groups))
        return Concat(4)(*(replace(op, groups=1)(*operands) for operands in groups))
    options = strides(op.window) | {"padding": padding}
    options |= {f"dilation_{name}_factor": axis.dilation for name, axis in zip("dhw"[-len(op.window) :], op.window)}
    bias = constant(np.zeros(filters, FLOAT32))  # XNNPACK needs one.
    if len(op.window) == 3:
        return builtin("CONV_3D", node.type, x, weights, bias, **options)
    if depth == 1 and op.groups > 1:
        options["depth_multiplier"] = filters // op.groups
        return builtin("DEPTHWISE_CONV_2D", node.type, x, move_axis(weights, 2, 0), bias, **options)
    return builtin("CONV_2D", node.type, x, move_axis(weights, -1, 0), bias, **options)


def _fully_connected(node: Value, x: Value, weights: Value) -> Value:
    return builtin("FULLY_CONNECTED", node.type, x, weights, keep_num_dims=x.rank > 2)


@writes(MatMul)
def _matmul(op: MatMul, node: Value, a: Value, b: Value) -> Value:
    if a.dtype != b.dtype:
        return _exact_product(MatMul(), _centered(a, op.zero_point), cast(b, FLOAT32))
    _check_float32(a)
    if 0 in (*a.shape, *b.shape):
        return broadcast_to(constant(0, FLOAT32), node.shape)
    if b.rank == 2 and is_fixed(b):
        return _fully_connected(node, a, transpose(b, (1, 0)))
    if node.rank > _MOST_AXES:
        stacks = [broadcast_to(x, (*node.shape[:-2], *x.shape[-2:])) for x in (a, b)]
        return reshape(op(*(reshape(x, (dims.product(x.shape[:-2]), *x.shape[-2:])) for x in stacks)), node.shape)
    return builtin("BATCH_MATMUL", node.type, a, b)


@writes(BlockMatMul)
def _block_matmul(op: BlockMatMul, node: Value, a: Value, *operands: Value) -> Value:
    """Whole where the format has such blocks, and the model lets its kernel round the activations."""
    packed, scales, shifts = map(data_of, operands)
    if packed is None or scales is None or shifts is None:
        return MatMul()(a, transpose(narrow(op.expanded(*operands), 1, 0, a.shape[-1]), (1, 0)))
    is_symmetric = op.bits == 4 and not op.adds_shifts and (shifts == 8).all()
    is_whole = op.block % _BLOCK_MULTIPLE == 0 and a.shape[-1] == 2 * packed.shape[1]
    with np.errstate(over="ignore"):
        halves = scales.astype(FLOAT16)
    if op.may_quantize and is_symmetric and is_whole and a.dtype == FLOAT32 and (halves == scales).all():
        levels = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1).astype(INT8) - 8
        return _fully_connected(node, a, Stored(levels, TensorType(INT8, levels.shape), block_scales=halves)())
    real = ConstantFolder()(op.expanded(*operands))
    assert real is not None
    return MatMul()(a, constant(real[:, : a.shape[-1]].T))


def _open_layer(value: Value, names: tuple[str, ...], is_shared: Callable[[Value], bool]) -> Value | None:
    """The layer with no activation that gives `value`, directly or through a reshape, and nothing else."""
    if is_builtin(value, "RESHAPE") and not is_shared(value) and value.shape[-1:] == value.inputs[0].shape[-1:]:
        value = value.inputs[0]
    if not isinstance(value.op, Builtin) or value.op.name not in names or value.dtype != FLOAT32 or is_shared(value):
        return None
    return None if value.op.option("fused_activation_function") else value


def _in_place_of(layer: Value, changed: Value, value: Value) -> Value:
    changed.origins = layer.origins
    return changed if value is layer else value.with_inputs((changed, *value.inputs[1:]))


def join_bias(node: Value, is_shared: Callable[[Value], bool]) -> Value | None:
    for value, bias in (node.inputs, node.inputs[::-1]) if is_builtin(node, "ADD") else ():
        layer = _open_layer(value, _TAKE_A_BIAS, is_shared)
        if layer is None or not is_fixed(bias) or value.shape != node.shape:
            continue
        has_none = all((data := data_of(old)) is not None and not data.any() for old in layer.inputs[2:])
        if has_none and bias.shape[-1:] == node.shape[-1:] == (bias.type.size,):
            return _in_place_of(layer, layer.op(*layer.inputs[:2], reshape(bias, node.shape[-1:])), value)
    return None


def join_activation(node: Value, is_shared: Callable[[Value], bool]) -> Value | None:
    if not isinstance(node.op, Builtin) or node.op.name not in ("RELU", "RELU6", "RELU_N1_TO_1"):
        return None
    if (layer := _open_layer(node.inputs[0], _TAKE_AN_ACTIVATION, is_shared)) is None:
        return None
    assert isinstance(layer.op, Builtin)
    fused = layer.op.with_options(fused_activation_function=getattr(tflite.ActivationFunctionType, node.op.name))
    return _in_place_of(layer, fused(*layer.inputs), node.inputs[0])
