"""The Fourier transform, and the parts of complex numbers."""

from __future__ import annotations

import numpy as np

from dunnock.formats.problems import unsupported
from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.node import Node
from dunnock.ir import dims
from dunnock.ir.graph import Value
from dunnock.ir.types import FLOAT32, FLOAT64
from dunnock.ops.bits import complex_from, complex_parts
from dunnock.ops.elementwise import apply, cast
from dunnock.ops.matmul import MatMul
from dunnock.ops.movement import narrow, reshape
from dunnock.ops.sources import constant

_LONGEST_TRANSFORM = 4096
"""Its two matrices then take 67 MB."""


def _fourier_matrices(length: int, rows: int, columns: int) -> tuple[Value, Value]:
    """The real and imaginary parts of one corner of the transform's matrix."""
    turns = np.exp(-2j * np.pi * np.arange(length) / length)
    places = np.outer(np.arange(rows), np.arange(columns)) % length
    return constant(turns.real.astype(FLOAT32)[places]), constant(turns.imag.astype(FLOAT32)[places])


@converts("RFFT2D")
def _rfft_2d(node: Node) -> Value:
    """Two matrix products. Padding with zeros is leaving out rows of the matrix."""
    x, (height, width) = node.floating(min_rank=2), node.fixed(1, "fft_length", 2)
    if not 1 <= min(height, width) <= max(height, width) <= _LONGEST_TRANSFORM:
        raise unsupported(f"a transform of {height} by {width} points", f"keep each from 1 to {_LONGEST_TRANSFORM}")
    *batch, rows, columns = x.shape
    if not isinstance(rows, int) or not isinstance(columns, int):
        raise unsupported("a transform of axes that follow the input shapes", "convert the model with fixed shapes")
    rows, columns, bins = min(rows, height), min(columns, width), width // 2 + 1
    x = reshape(narrow(narrow(x, x.rank - 2, 0, rows), x.rank - 1, 0, columns), [dims.product(batch) * rows, columns])
    real, imaginary = (
        reshape(MatMul()(x, part), [*batch, rows, bins]) for part in _fourier_matrices(width, columns, bins)
    )
    if height == rows == 1:
        return complex_from(real, imaginary)
    (cosines, sines), times = _fourier_matrices(height, height, rows), MatMul()
    return complex_from(times(cosines, real) - times(sines, imaginary), times(cosines, imaginary) + times(sines, real))


@converts("REAL", "IMAG")
def _part(node: Node) -> Value:
    return complex_parts(node.stored())[node.operator == "IMAG"]


@converts("COMPLEX_ABS")
def _complex_abs(node: Node) -> Value:
    real, imaginary = (
        cast(part, FLOAT64) for part in complex_parts(node.stored())
    )  # The squares may overflow float32.
    return cast(apply("sqrt", real * real + imaginary * imaginary), FLOAT32)
