"""Pictures from the bytes of their files."""

from __future__ import annotations

import io
from dataclasses import dataclass

import numpy as np

from dunnock.ir.dims import Shape
from dunnock.ir.rules import Checker, invalid
from dunnock.ir.types import INT64, UINT8, Array, TensorType
from dunnock.ir.values import Primitive

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
"""Pillow knows more, and runs other programs for some."""


@dataclass(frozen=True)
class DecodePicture(Primitive):
    """[height, width, channels], as grey or as RGB; or with no `size`, the height and the width.

    What cannot be decoded is a picture of no size.
    """

    channels: int
    size: Shape | None = None

    def infer(self, check: Checker, encoded: TensorType) -> TensorType:
        if encoded.dtype != UINT8 or encoded.rank != 1:
            raise invalid(f"its input must be a vector of bytes, but is {encoded}")
        return TensorType(INT64, (2,)) if self.size is None else TensorType(UINT8, (*self.size, self.channels))

    def evaluate(self, encoded: Array) -> Array:
        pixels = self._pixels(encoded.tobytes())  # Even for the size: a header may be whole where the rest is not.
        return np.array(pixels.shape[:2], INT64) if self.size is None else pixels

    def _pixels(self, encoded: bytes) -> Array:
        from PIL import Image

        try:
            with Image.open(io.BytesIO(encoded), formats=_FORMATS) as opened:
                # Pillow would clip 16-bit levels, where it should scale them.
                is_deep = opened.mode.startswith("I")
                picture = Image.fromarray((np.asarray(opened) >> 8).astype(UINT8)) if is_deep else opened
                pixels = np.asarray(picture.convert("L" if self.channels == 1 else "RGB"))
        except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
            return np.empty((0, 0, self.channels), UINT8)
        return pixels.reshape(*pixels.shape[:2], self.channels)
