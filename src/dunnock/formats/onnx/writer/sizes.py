"""The ONNX operators that compute symbolic extents."""

from __future__ import annotations

from dunnock.formats.onnx.writer.standard import standard
from dunnock.formats.sizes import SizeWriter
from dunnock.ir.types import INT64, TensorType
from dunnock.ir.values import Value

_ONE_EXTENT = TensorType(INT64, (1,))


class OnnxSizes(SizeWriter):
    integer = INT64

    def _extent(self, value: Value, axis: int) -> Value:
        return standard("Shape", _ONE_EXTENT, value, start=axis, end=axis + 1)

    def _truncated(self, x: Value) -> Value:
        return standard("Cast", _ONE_EXTENT, x, to=INT64)

    def _floor_quotient(self, dividend: Value, divisor: Value, *, may_be_negative: bool) -> Value:
        if may_be_negative:  # Div rounds toward zero.
            dividend = dividend - standard("Mod", _ONE_EXTENT, dividend, divisor)
        return standard("Div", _ONE_EXTENT, dividend, divisor)
