"""Reductions, and the normalisations that ONNX has whole."""

from __future__ import annotations

import numpy as np

from dunnock.formats.onnx.writer.standard import common_integer, is_standard, standard, vector, writes
from dunnock.ir import dims
from dunnock.ir.rules import left_pad, with_extent
from dunnock.ir.types import BOOL, FLOAT64, INT64, UINT8
from dunnock.ir.values import Value, apply, cast, constant
from dunnock.ops.composites.cumulative import Accumulate
from dunnock.ops.composites.normalization import BatchNorm, Softmax, Standardize
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import broadcast_to, move_axis, narrow, pad, reshape
from dunnock.ops.primitives.reduction import ArgExtreme, Reduce, identity_of

_NAMES = {"add": "ReduceSum", "multiply": "ReduceProd", "maximum": "ReduceMax", "minimum": "ReduceMin"}


def in_signed_order(x: Value) -> Value:
    """An int32 or int64 that compares as the integer `x` does."""
    signed = cast(x, common_integer(x.dtype))
    return apply("xor", signed, np.iinfo(INT64).min) if x.dtype == np.uint64 else signed


@writes(Reduce)
def _reduce(op: Reduce, node: Value, x: Value) -> Value:
    if not op.axes:
        return x
    if x.dtype.kind == "b":
        return cast(op(cast(x, UINT8)), x.dtype)
    is_count = is_standard(x, "Cast") and x.inputs[0].dtype == BOOL and x.dtype == common_integer(x.dtype)
    if x.dtype.kind != "f" and not is_count and op.function in ("add", "multiply"):
        for axis in op.axes:
            x = (_wrapping_sum if op.function == "add" else _wrapping_product)(x, axis)
        return x
    if x.dtype.kind == "f" or x.dtype.itemsize == 1 or x.dtype == common_integer(x.dtype):
        return standard(_NAMES[op.function], node.type, x, vector(op.axes))
    extreme = op(in_signed_order(x))
    if x.dtype == np.uint64:
        return cast(apply("xor", extreme, np.iinfo(INT64).min), x.dtype)
    # An empty axis gives the wider type's identity.
    return cast(apply(op.function, extreme, identity_of(op.function, x.dtype)), x.dtype)


def _wrapping_sum(x: Value, axis: int) -> Value:
    """As a product with ones: ONNX Runtime's ReduceSum of integers goes through float64, and saturates."""
    rows = cast(move_axis(x, axis, -1), common_integer(x.dtype))
    ones = broadcast_to(constant(1, rows.dtype), (x.shape[axis], 1))
    total = MatMul()(reshape(rows, (dims.product(rows.shape[:-1]), x.shape[axis])), ones)
    return cast(reshape(total, with_extent(x.shape, axis, 1)), x.dtype)


def _wrapping_product(x: Value, axis: int) -> Value:
    """By multiplying halves, as often as the longest possible axis needs."""
    zeros, longest = (0,) * x.rank, min(dims.bounds(x.shape[axis])[1], dims.LARGEST_SYMBOL)
    for _ in range(max(int(longest) - 1, 1).bit_length()):
        half = dims.maximum(dims.ceil_div(x.shape[axis], 2), 1)
        x = pad(x, zeros, with_extent(zeros, axis, 2 * half - x.shape[axis]), 1)
        x = narrow(x, axis, 0, half) * narrow(x, axis, half, half)
    return reshape(x, with_extent(x.shape, axis, 1))


@writes(Accumulate)
def _accumulate(op: Accumulate, node: Value, x: Value) -> Value | None:
    if op.function != "add":
        return None
    x = x if x.dtype.kind == "f" else cast(x, common_integer(x.dtype))
    return cast(standard("CumSum", x.type, x, constant(op.axis, INT64)), node.dtype)


@writes(ArgExtreme)
def _arg_extreme(op: ArgExtreme, node: Value, x: Value) -> Value:
    operator = "ArgMax" if op.function == "maximum" else "ArgMin"
    x = x if x.dtype.kind == "f" else in_signed_order(x)
    return standard(operator, node.type, x, axis=op.axis, select_last_index=int(op.prefer_last))


@writes(Softmax)
def _softmax(op: Softmax, node: Value, x: Value) -> Value:
    return standard("Softmax", node.type, x, axis=op.axis)


@writes(BatchNorm)
def _batch_norm(op: BatchNorm, node: Value, x: Value, *parameters: Value) -> Value | None:
    if op.axis != 1:
        return None
    return standard("BatchNormalization", node.type, x, *(cast(y, x.dtype) for y in parameters), epsilon=op.epsilon)


@writes(Standardize)
def _standardize(op: Standardize, node: Value, x: Value) -> Value | None:
    return normalization(op, x, constant(1, x.dtype), None)


def normalization(op: Standardize, x: Value, gain: Value, bias: Value | None) -> Value | None:
    """op(x) * gain + bias as a layer norm or an instance norm, if it is one."""
    first = x.rank - len(op.axes)
    if not op.axes or op.axes != tuple(range(first, x.rank)) or x.dtype == FLOAT64:
        return None
    parameters = [gain] if bias is None else [gain, bias]
    varying = {axis for y in parameters for axis, extent in enumerate(left_pad(y.shape, x.rank)) if extent != 1}
    if varying <= set(op.axes) and dims.is_static(x.shape[first:]):  # ONNX Runtime refuses empty rows.
        shaped = (broadcast_to(reshape(y, y.shape[-len(op.axes) :]), x.shape[first:]) for y in parameters)
        return standard("LayerNormalization", x.type, x, *shaped, axis=first, epsilon=op.epsilon)
    if first == 2 and varying == {1}:
        parameters = [gain, constant(0, x.dtype) if bias is None else bias]
        shaped = (broadcast_to(reshape(y, [y.type.size]), x.shape[1:2]) for y in parameters)
        return standard("InstanceNormalization", x.type, x, *shaped, epsilon=op.epsilon)
    return None
