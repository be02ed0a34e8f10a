"""Weights in the block formats of GGUF. A block holds small integers, with a scale for each run of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.ir.extras import import_extra
from dunnock.ir.rules import Checker, invalid
from dunnock.ir.types import FLOAT16, FLOAT32, INT8, UINT8, Array, DType, TensorType
from dunnock.ir.values import Primitive


def _scale(blocks: Array, dtype: DType) -> Array:
    return np.ascontiguousarray(blocks[:, : dtype.itemsize]).view(dtype).astype(FLOAT32)


def _fields(packed: Array, bits: int) -> Array:
    """The earlier lie in the lower bits."""
    fields = (packed[..., None] >> np.arange(0, 8, bits, dtype=UINT8)) & (2**bits - 1)
    return np.asarray(fields, INT8).reshape(len(packed), -1)


@dataclass(frozen=True)
class BlockFormat:
    elements: int
    size: int
    """In bytes."""
    decode: Callable[[Array], Array] | None = None
    """Only for those that the `gguf` library cannot decode."""


FORMATS = {
    "q1_0": BlockFormat(128, 18, lambda b: _scale(b, FLOAT16) * (_fields(b[:, 2:], 1) * 2 - 1)),
    "q2_0": BlockFormat(64, 18, lambda b: _scale(b, FLOAT16) * (_fields(b[:, 2:], 2) - 1)),
    "q8_1": BlockFormat(32, 36, lambda b: _scale(b, FLOAT16) * b[:, 4:].view(INT8)),
    "q8_k": BlockFormat(256, 292, lambda b: _scale(b, FLOAT32) * b[:, 4:260].view(INT8)),
    "q4_0": BlockFormat(32, 18),
    "q4_1": BlockFormat(32, 20),
    "q5_0": BlockFormat(32, 22),
    "q5_1": BlockFormat(32, 24),
    "q8_0": BlockFormat(32, 34),
    "q2_k": BlockFormat(256, 84),
    "q3_k": BlockFormat(256, 110),
    "q4_k": BlockFormat(256, 144),
    "q5_k": BlockFormat(256, 176),
    "q6_k": BlockFormat(256, 210),
    "iq4_nl": BlockFormat(32, 18),
    "iq4_xs": BlockFormat(256, 136),
    "tq1_0": BlockFormat(256, 54),
    "tq2_0": BlockFormat(256, 66),
    "mxfp4": BlockFormat(32, 17),
    "nvfp4": BlockFormat(64, 36),
}


@dataclass(frozen=True)
class DecodeBlocks(Primitive):
    """From a row of bytes for each block to a row of float32, by one of `FORMATS`."""

    format: str

    def infer(self, check: Checker, blocks: TensorType) -> TensorType:
        layout = FORMATS[self.format]
        if blocks.dtype != UINT8 or blocks.shape[1:] != (layout.size,):
            raise invalid(f"its input must be blocks of {layout.size} bytes, but is {blocks}")
        if layout.decode is None:
            self._library()
        return TensorType(FLOAT32, (blocks.shape[0], layout.elements))

    def _library(self) -> Any:
        return import_extra("gguf", "generate", f"the format {self.format}")

    def evaluate(self, blocks: Array) -> Array:
        layout = FORMATS[self.format]
        if not len(blocks):
            return np.empty((0, layout.elements), FLOAT32)
        with np.errstate(all="ignore"):
            if layout.decode is not None:
                return layout.decode(blocks)
            gguf = self._library()
            return np.asarray(gguf.dequantize(blocks, gguf.GGMLQuantizationType[self.format.upper()]), FLOAT32)
