"""The Fourier transform, and the parts of complex numbers."""

from __future__ import annotations

from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.node import Node
from dunnock.ir.types import FLOAT32, FLOAT64
from dunnock.ir.values import Value, apply, cast
from dunnock.ops.functions.fourier import Signal, checked_length, transform, with_length
from dunnock.ops.primitives.bits import complex_from, complex_parts
from dunnock.ops.primitives.movement import move_axis


@converts("RFFT2D")
def _rfft_2d(node: Node) -> Value:
    x, (height, width) = node.floating(min_rank=2), node.fixed(1, "fft_length", 2)
    rows = transform(Signal(with_length(x, checked_length(width))), width, width // 2 + 1)
    columns = rows.map(lambda part: with_length(move_axis(part, -2, -1), checked_length(height)))
    spectrum = (transform(columns, height, height) if height > 1 else columns).map(lambda part: move_axis(part, -1, -2))
    assert spectrum.imaginary is not None
    return complex_from(spectrum.real, spectrum.imaginary)


@converts("REAL", "IMAG")
def _part(node: Node) -> Value:
    return complex_parts(node.stored())[node.operator == "IMAG"]


@converts("COMPLEX_ABS")
def _complex_abs(node: Node) -> Value:
    real, imaginary = (
        cast(part, FLOAT64) for part in complex_parts(node.stored())
    )  # The squares may overflow float32.
    return cast(apply("sqrt", real * real + imaginary * imaginary), FLOAT32)
