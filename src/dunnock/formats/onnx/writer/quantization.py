"""QuantizeLinear and DequantizeLinear, and their place beside the operators that they belong to."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dunnock.formats.onnx.writer.standard import standard, writes
from dunnock.ir.types import FLOAT32, INT8, INT32, UINT8, DType, Quantization, TensorType
from dunnock.ir.values import Value, apply, cast, clip, constant, where
from dunnock.ops.composites.integer_gemm import SIGN_SHIFT
from dunnock.ops.composites.quantization import Dequantize, Quantize, Saturate, with_axis_moved
from dunnock.ops.primitives.movement import Reshape, Slice, Transpose


def _linear(operator: str, result: TensorType, x: Value, quantization: Quantization, dtype: DType) -> Value | None:
    scales, zero_points = np.broadcast_arrays(np.asarray(quantization.scale, FLOAT32), quantization.zero_point)
    if (zero_points != zero_points.astype(dtype)).any():
        return None
    shape, axis = ((), {}) if scales.size == 1 else ((-1,), {"axis": quantization.axis})
    offsets = [] if dtype == INT32 else [constant(zero_points.reshape(shape), dtype)]
    return standard(operator, result, x, constant(scales.reshape(shape)), *offsets, **axis)


@writes(Quantize)
def _quantize(op: Quantize, node: Value, x: Value) -> Value | None:
    return _linear("QuantizeLinear", node.type, x, op.quantization, op.dtype) if op.dtype.itemsize <= 2 else None


@writes(Dequantize)
def _dequantize(op: Dequantize, node: Value, x: Value) -> Value | None:
    is_standard = x.dtype.itemsize <= 2 or (x.dtype == INT32 and not np.any(op.quantization.zero_point))
    return _linear("DequantizeLinear", node.type, x, op.quantization, x.dtype) if is_standard else None


@writes(Saturate)
def _saturate(op: Saturate, node: Value, x: Value) -> Value:
    shifted = apply("rint", x) + op.zero_point if op.zero_point else apply("rint", x)
    kept = clip(where(apply("equal", x, x), shifted, op.low), op.low, op.high)
    return standard("Cast", node.type, kept, to=op.dtype)


def move_stored_values(node: Value) -> Value | None:
    """Transpose and reshape the integers, not the floats. Runtimes fuse only what touches its Q and DQ nodes."""
    if not node.inputs:
        return None
    op, source = node.op, node.inputs[0]
    if isinstance(op, Transpose | Reshape) and isinstance(source.op, Dequantize):
        moved = with_axis_moved(source.op.quantization, node)
        return None if moved is None else Dequantize(moved)(op(source.inputs[0]))
    if isinstance(op, Quantize) and isinstance(source.op, Reshape) and op.quantization.axis is None:
        return source.op(op(source.inputs[0]))
    return None


def _unsigned(x: Value) -> Value | None:
    """The uint8 that is 128 more than `x`, if that costs nothing."""
    if isinstance(x.op, Quantize):
        return Quantize(UINT8, _shifted(x.op.quantization))(x.inputs[0])
    source = _unsigned(x.inputs[0]) if isinstance(x.op, Transpose | Reshape | Slice) else None
    return None if source is None else x.op(source)


def _shifted(quantization: Quantization) -> Quantization:
    zero = quantization.zero_point
    shifted = tuple(each + SIGN_SHIFT for each in zero) if isinstance(zero, tuple) else zero + SIGN_SHIFT
    return replace(quantization, zero_point=shifted)


def unsign_activations(node: Value) -> Value | None:
    """The numbers are the same, but on x86 ONNX Runtime fuses nothing round an int8 tensor that has two readers."""
    if not isinstance(node.op, Dequantize) or node.inputs[0].dtype != INT8:
        return None
    stored = _unsigned(node.inputs[0])
    return None if stored is None else Dequantize(_shifted(node.op.quantization))(stored)


def drop_round_trip(node: Value) -> Value | None:
    if not isinstance(node.op, Quantize) or node.inputs[0].op != Dequantize(node.op.quantization):
        return None
    (stored,), scales = node.inputs[0].inputs, np.ravel(node.op.quantization.scale)
    is_exact = stored.dtype == node.dtype and node.dtype.itemsize <= 2 and all(1e-30 < scale < 1e30 for scale in scales)
    return cast(stored, node.dtype) if is_exact else None
