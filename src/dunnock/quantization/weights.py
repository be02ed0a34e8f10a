"""A layer's weights and bias as integers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dunnock.ir.types import FLOAT32, FLOAT64, INT8, INT32, Array, Quantization

_LARGEST_WEIGHT, _LARGEST_INPUT = 127, 255
# Half of what int32 holds, because rounding can double a small weight.
_LARGEST_SUM = 2**30 - 2**10
# Far from float32's underflow, for channels that are all zeros.
_LEAST_SCALE = 2.0**-80


class Integers(NamedTuple):
    data: Array
    quantization: Quantization


def quantize_parameters(weights: Array, bias: Array | None, input_scale: float) -> tuple[Integers, Integers | None]:
    """Symmetric int8 weights with a scale for each output channel, which is the last axis, and an int32 bias."""
    channels = weights.shape[-1]
    magnitudes = np.abs(weights).reshape(-1, channels)
    offsets = np.zeros(channels) if bias is None else np.broadcast_to(bias.reshape(-1), channels).astype(FLOAT64)
    largest_sum = magnitudes.sum(0, FLOAT64) * _LARGEST_INPUT + np.abs(offsets) / input_scale
    needed = np.maximum(magnitudes.max(0) / _LARGEST_WEIGHT, largest_sum / _LARGEST_SUM)
    scales = needed.clip(_LEAST_SCALE / min(input_scale, 1), np.finfo(FLOAT32).max / max(input_scale, 1) / 2)
    scales = scales.astype(FLOAT32)
    stored = np.rint(weights / scales).clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT).astype(INT8, order="C")
    quantized = Integers(stored, _per_channel(scales, weights.ndim - 1))
    if bias is None:
        return quantized, None
    bias_scales = np.float32(input_scale) * scales
    sums = np.rint(offsets / bias_scales).clip(-(2**31), 2**31 - 1).astype(INT32)
    return quantized, Integers(sums, _per_channel(bias_scales, 0))


def _per_channel(scales: Array, axis: int) -> Quantization:
    return Quantization(scale=tuple(scales.tolist()), axis=axis)
