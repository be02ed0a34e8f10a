"""Weights in the block formats of GGUF. A block holds small integers, with a scale for each run of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dunnock.ir.rules import Checker, invalid
from dunnock.ir.types import FLOAT16, FLOAT32, INT8, INT16, UINT8, Array, DType, TensorType
from dunnock.ir.values import Primitive

_UNEVEN_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], INT16)
_TWICE_FLOAT4 = np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).ravel()


@dataclass(frozen=True)
class _Blocks:
    """Reads the same bytes of every block. Each result has a row for each block."""

    data: Array

    def numbers(self, start: int, count: int, dtype: DType = UINT8) -> Array:
        return np.ascontiguousarray(self.data[:, start : start + count * dtype.itemsize]).view(dtype)

    def half(self, start: int) -> Array:
        return self.numbers(start, 1, FLOAT16).astype(FLOAT32)

    def fields(self, start: int, stop: int, bits: int, run: int) -> Array:
        """The lowest field of each of `run` bytes, then the next field of each, and so on to the next run."""
        runs = self.data[:, start:stop].reshape(len(self.data), -1, 1, run)
        fields = (runs >> np.arange(0, 8, bits, dtype=UINT8)[:, None]) & (2**bits - 1)
        return np.asarray(fields, INT16).reshape(len(self.data), -1)


def _scaled(scales: Array, levels: Array, offsets: Array | None = None) -> Array:
    """Each scale and offset serves an equal run of the levels."""
    result = levels.reshape(*scales.shape, -1).astype(FLOAT32) * scales[..., None]
    return np.asarray(result if offsets is None else result + offsets[..., None]).reshape(levels.shape)


def _five_bits(b: _Blocks, start: int) -> Array:
    return np.asarray(b.fields(start, start + 4, 1, 1) * 16 + b.fields(start + 4, start + 20, 4, 16))


def _q2_k(b: _Blocks) -> Array:
    scales, minima = np.split(b.fields(0, 16, 4, 16), 2, axis=1)
    return _scaled(b.half(80) * scales, b.fields(16, 80, 2, 32), -(b.half(82) * minima))


def _q3_k(b: _Blocks) -> Array:
    scales = b.fields(96, 104, 4, 8) + b.fields(104, 108, 2, 4) * 16 - 32
    return _scaled(b.half(108) * scales, b.fields(32, 96, 2, 32) + b.fields(0, 32, 1, 32) * 4 - 4)


def _with_six_bit_scales(b: _Blocks, levels: Array) -> Array:
    """Four scales and four minima have a byte each. The spare bits of those top up the nibbles of the other eight."""
    early = b.numbers(4, 8)
    late = b.fields(12, 16, 4, 4) + (early >> 6) * 16
    scales, minima = (np.hstack([early[:, at : at + 4] & 63, late[:, at : at + 4]]) for at in (0, 4))
    return _scaled(b.half(0) * scales, levels, -(b.half(2) * minima))


def _q6_k(b: _Blocks) -> Array:
    levels = b.fields(0, 128, 4, 64) + b.fields(128, 192, 2, 32) * 16 - 32
    return _scaled(b.half(208) * b.numbers(192, 16, INT8), levels)


def _iq4_xs(b: _Blocks) -> Array:
    scales = b.fields(4, 8, 4, 1) + b.fields(2, 4, 2, 1) * 16 - 32
    return _scaled(b.half(0) * scales, _UNEVEN_LEVELS[b.fields(8, 136, 4, 16)])


def _tq1_0(b: _Blocks) -> Array:
    """A byte is a fraction of 256. Tripling it wraps the leading digit away."""
    runs = ((b.numbers(0, 32), 5), (b.numbers(32, 16), 5), (b.numbers(48, 4), 4))
    fractions = np.hstack([run * np.uint8(3**digit) for run, digits in runs for digit in range(digits)])
    return _scaled(b.half(52), fractions.astype(INT16) * 3 // 256 - 1)


def _mxfp4(b: _Blocks) -> Array:
    scales = np.ldexp(1.0, b.numbers(0, 1).astype(INT16) - 128).astype(FLOAT32)
    return _scaled(scales, _TWICE_FLOAT4[b.fields(1, 17, 4, 16)])


def _nvfp4(b: _Blocks) -> Array:
    codes = b.numbers(0, 4).astype(INT16)
    exponents = codes // 8 % 16
    scales = np.ldexp((codes % 8 + 8 * (exponents > 0)) * (codes != 127), np.maximum(exponents, 1) - 11)
    return _scaled(scales.astype(FLOAT32), _TWICE_FLOAT4[b.fields(4, 36, 4, 8)])


@dataclass(frozen=True)
class BlockFormat:
    elements: int
    size: int
    """In bytes."""
    decode: Callable[[_Blocks], Array]


FORMATS = {
    "q1_0": BlockFormat(128, 18, lambda b: _scaled(b.half(0), b.fields(2, 18, 1, 1) * 2 - 1)),
    "q2_0": BlockFormat(64, 18, lambda b: _scaled(b.half(0), b.fields(2, 18, 2, 1) - 1)),
    "q4_0": BlockFormat(32, 18, lambda b: _scaled(b.half(0), b.fields(2, 18, 4, 16) - 8)),
    "q4_1": BlockFormat(32, 20, lambda b: _scaled(b.half(0), b.fields(4, 20, 4, 16), b.half(2))),
    "q5_0": BlockFormat(32, 22, lambda b: _scaled(b.half(0), _five_bits(b, 2) - 16)),
    "q5_1": BlockFormat(32, 24, lambda b: _scaled(b.half(0), _five_bits(b, 4), b.half(2))),
    "q8_0": BlockFormat(32, 34, lambda b: _scaled(b.half(0), b.numbers(2, 32, INT8))),
    "q8_1": BlockFormat(32, 36, lambda b: _scaled(b.half(0), b.numbers(4, 32, INT8))),
    "q2_k": BlockFormat(256, 84, _q2_k),
    "q3_k": BlockFormat(256, 110, _q3_k),
    "q4_k": BlockFormat(256, 144, lambda b: _with_six_bit_scales(b, b.fields(16, 144, 4, 32))),
    "q5_k": BlockFormat(
        256, 176, lambda b: _with_six_bit_scales(b, b.fields(16, 48, 1, 32) * 16 + b.fields(48, 176, 4, 32))
    ),
    "q6_k": BlockFormat(256, 210, _q6_k),
    "q8_k": BlockFormat(256, 292, lambda b: _scaled(b.numbers(0, 1, FLOAT32), b.numbers(4, 256, INT8))),
    "iq4_nl": BlockFormat(32, 18, lambda b: _scaled(b.half(0), _UNEVEN_LEVELS[b.fields(2, 18, 4, 16)])),
    "iq4_xs": BlockFormat(256, 136, _iq4_xs),
    "tq1_0": BlockFormat(256, 54, _tq1_0),
    "tq2_0": BlockFormat(256, 66, lambda b: _scaled(b.half(64), b.fields(0, 64, 2, 32) - 1)),
    "mxfp4": BlockFormat(32, 17, _mxfp4),
    "nvfp4": BlockFormat(64, 36, _nvfp4),
}


@dataclass(frozen=True)
class DecodeBlocks(Primitive):
    """From a row of bytes for each block to a row of float32, by one of `FORMATS`."""

    format: str

    def infer(self, check: Checker, blocks: TensorType) -> TensorType:
        layout = FORMATS[self.format]
        if blocks.dtype != UINT8 or blocks.shape[1:] != (layout.size,):
            raise invalid(f"its input must be blocks of {layout.size} bytes, but is {blocks}")
        return TensorType(FLOAT32, (blocks.shape[0], layout.elements))

    def evaluate(self, blocks: Array) -> Array:
        layout = FORMATS[self.format]
        with np.errstate(all="ignore"):
            return layout.decode(_Blocks(blocks)) if len(blocks) else np.empty((0, layout.elements), FLOAT32)
