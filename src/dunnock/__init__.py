"""Runs neural networks on the device. The names in `__all__` are the public interface; all else is internal."""

from dunnock.api.loading import load
from dunnock.api.model import Model, TensorInfo
from dunnock.ir.errors import DunnockError, Problem
from dunnock.ir.types import Quantization
from dunnock.quantization.quantizer import quantize
from dunnock.quantization.report import QuantizationReport
from dunnock.runtime.partition import Fallback
from dunnock.runtime.schedule import MemoryUse
from dunnock.runtime.session import Session

__all__ = [
    "DunnockError",
    "Fallback",
    "MemoryUse",
    "Model",
    "Problem",
    "Quantization",
    "QuantizationReport",
    "Session",
    "TensorInfo",
    "load",
    "quantize",
]
