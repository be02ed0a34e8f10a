"""8-bit tensors as TFLite's kernels want them: each with its own scale, and of one sign within an operator."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dunnock.formats.tflite.writer.builtin import Builtin, Stored, is_builtin, vector
from dunnock.ir.dims import Sizes
from dunnock.ir.types import FLOAT32, FLOAT64, INT8, INT32, UINT8, Array, DType, Quantization, TensorType, parameters
from dunnock.ir.values import Constant, Value
from dunnock.ops.composites.integer_gemm import SIGN_SHIFT
from dunnock.ops.composites.quantization import Dequantize, Quantize, of_sums

_LARGEST_BIAS = 2**31 - 1


@dataclass(frozen=True)
class Format:
    """How a tensor with one scale is held in 8 bits."""

    dtype: DType
    scale: float
    zero_point: int

    @staticmethod
    def of(dtype: DType, quantization: Quantization) -> Format | None:
        scale, zero_point = parameters(quantization, 1 + (quantization.axis or 0))
        if dtype not in (INT8, UINT8) or scale.ndim or zero_point.ndim or not scale:
            return None
        fits = np.iinfo(dtype).min <= zero_point <= np.iinfo(dtype).max
        return Format(dtype, float(scale), int(zero_point)) if fits else None

    @property
    def quantization(self) -> Quantization:
        return Quantization(scale=self.scale, zero_point=self.zero_point)

    def with_sign(self, dtype: DType) -> Format:
        shift = 0 if dtype == self.dtype else SIGN_SHIFT if dtype == UINT8 else -SIGN_SHIFT
        return Format(dtype, self.scale, self.zero_point + shift)

    def levels(self, real: Array) -> Array:
        limits = np.iinfo(self.dtype)
        with np.errstate(all="ignore"):
            steps = np.rint(real.astype(FLOAT32) / np.float32(self.scale)) + self.zero_point
        return np.asarray(np.fmin(np.fmax(steps, limits.min), limits.max)).astype(self.dtype)

    def holds(self, real: Array) -> bool:
        return bool(((self.levels(real).astype(FLOAT32) - self.zero_point) * np.float32(self.scale) == real).all())


def format_of(conversion: Value) -> Format | None:
    """Of what a `Quantize` gives, or a `Dequantize` reads."""
    if isinstance(op := conversion.op, Quantize):
        return Format.of(op.dtype, op.quantization)
    return Format.of(conversion.inputs[0].dtype, op.quantization) if isinstance(op, Dequantize) else None


def quantized(op: Builtin, form: Format, *inputs: Value) -> Value:
    result = TensorType(form.dtype, op.results[0].shape, form.quantization)
    return replace(op, results=(result,), is_quantized=True)(*inputs)


def labelled(x: Value, quantization: Quantization | None) -> Value:
    """The same integers under another scale, or none."""
    return x if x.type.quantization == quantization else copied_as(x, quantization)


def copied_as(x: Value, quantization: Quantization | None) -> Value:
    """A reshape copies the bytes, whatever its two scales are."""
    if sum(not isinstance(extent, int) for extent in x.shape) > 1:
        shape = Builtin("SHAPE", (("out_type", INT32),), (TensorType(INT32, (x.rank,)),))(x)
    else:
        shape = vector([extent if isinstance(extent, int) else -1 for extent in x.shape])
    return Builtin("RESHAPE", (), (replace(x.type, quantization=quantization),), is_quantized=True)(x, shape)


def as_sign(x: Value, dtype: DType) -> Value:
    """The same real numbers in the other 8-bit type."""
    if x.dtype == dtype:
        return x
    assert x.type.quantization is not None
    form = Format.of(x.dtype, x.type.quantization)
    assert form is not None
    other = form.with_sign(dtype)
    if is_builtin(x, "QUANTIZE") and x.inputs[0].type == TensorType(dtype, x.shape, other.quantization):
        return x.inputs[0]
    return quantized(Builtin("QUANTIZE", (), (x.type,)), other, x)


def _constant_behind(real: Value) -> tuple[Array, str | None] | None:
    """Its numbers and its name. They are float64, which holds every int32."""
    source = real.inputs[0] if isinstance(real.op, Dequantize) else real
    if not isinstance(source.op, Constant):
        return None
    data = source.op.data.astype(FLOAT64)
    if isinstance(real.op, Dequantize):
        scale, zero_point = parameters(real.op.quantization, real.rank)
        data = (data - zero_point) * scale
    return data, source.op.name


def constant_in(real: Value, form: Format) -> Value:
    found = _constant_behind(real)
    assert found is not None
    return Stored(form.levels(found[0]), TensorType(form.dtype, real.shape, form.quantization), found[1])()


def stored_weights(layer: Value, preferred: DType) -> Value | None:
    """Its weights as int8 with no zero point, or as uint8 with one scale."""
    assert isinstance(layer.op, Builtin)
    real = layer.inputs[1]
    if not isinstance(real.op, Dequantize) or not isinstance(stored := real.inputs[0].op, Constant):
        return None
    scale, zero_point = parameters(real.op.quantization, real.rank)
    channels = real.rank - 1 if layer.op.name == "DEPTHWISE_CONV_2D" else 0
    if stored.data.dtype not in (INT8, UINT8) or not scale.all() or not stored.data.size:
        return None
    is_grouped = layer.op.name == "CONV_2D" and layer.inputs[0].shape[-1] != real.shape[-1]
    form = format_of(real)
    unsigned = None if form is None or is_grouped else constant_in(real, form.with_sign(UINT8))
    if unsigned is not None and preferred == UINT8:
        return unsigned
    levels = stored.data.astype(np.int16) - zero_point.astype(np.int16)
    # NEON's kernels add two products in 16 bits, which -128 could overflow.
    if np.abs(levels).max() < SIGN_SHIFT and (not scale.ndim or real.op.quantization.axis == channels):
        each = Quantization(scale=tuple(scale.ravel().tolist()), axis=channels)
        quantization = each if scale.ndim else Quantization(scale=float(scale))
        return Stored(levels.astype(INT8), TensorType(INT8, real.shape, quantization), stored.name)()
    return unsigned


def integer_bias(layer: Value, source: Quantization, weights: Quantization) -> Value | None:
    """On the scale of the layer's sums."""
    filters = Sizes({}).shape(layer.shape[-1:])
    found = _constant_behind(layer.inputs[2]) if len(layer.inputs) > 2 else (np.zeros(filters), None)
    quantization = of_sums(source, weights)
    if found is None or not np.all(quantization.scale):
        return None
    sums = np.rint(found[0] / np.asarray(quantization.scale))
    if not (np.abs(sums) <= _LARGEST_BIAS).all():
        return None
    return Stored(sums.astype(INT32), TensorType(INT32, filters, quantization), found[1])()
