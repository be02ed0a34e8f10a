"""Lets a program import ONNX Runtime's quantiser that does not go on to use it."""

from enum import Enum as _Enum

from dunnock.compat.refusals import refusals as _refusals

_NAMES = (
    "CalibraterBase DynamicQuantConfig MinMaxCalibrater QDQQuantizer StaticQuantConfig create_calibrator "
    "get_qdq_config quant_pre_process quantize quantize_dynamic quantize_static write_calibration_table"
)
globals().update(_refusals({_NAMES: "use `dunnock quantize`, or install onnxruntime, whose own tools are then used"}))

CalibrationMethod = _Enum("CalibrationMethod", "MinMax Entropy Percentile Distribution", start=0)
QuantFormat = _Enum("QuantFormat", "QOperator QDQ", start=0)
QuantType = _Enum("QuantType", "QInt8 QUInt8 QFLOAT8E4M3FN QInt16 QUInt16 QInt4 QUInt4", start=0)
QuantizationMode = _Enum("QuantizationMode", "IntegerOps QLinearOps", start=0)


class CalibrationDataReader:
    """Programs derive their own from it."""
