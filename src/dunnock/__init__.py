"""Runs neural networks on the device. The names in `__all__` are the public interface; all else is internal."""

from dunnock.api.builder import GraphBuilder
from dunnock.api.builder.tensor import Tensor
from dunnock.api.exporting import Export, export_c
from dunnock.api.loading import load
from dunnock.api.model import Model
from dunnock.api.queries import Report, query
from dunnock.debugging.checking import check
from dunnock.debugging.profiling import Profile, ProfiledStep, profile
from dunnock.debugging.verifying import LayerError, Verification, verify
from dunnock.ir.errors import DunnockError, Problem
from dunnock.ir.info import TensorInfo
from dunnock.ir.types import Quantization
from dunnock.quantization.quantizer import quantize
from dunnock.quantization.report import QuantizationReport
from dunnock.runtime.compiled_graph import MemoryUse
from dunnock.runtime.placement import Fallback, Placement
from dunnock.runtime.session import Session

__all__ = [
    "DunnockError",
    "Export",
    "Fallback",
    "GraphBuilder",
    "LayerError",
    "MemoryUse",
    "Model",
    "Placement",
    "Problem",
    "Profile",
    "ProfiledStep",
    "Quantization",
    "QuantizationReport",
    "Report",
    "Session",
    "Tensor",
    "TensorInfo",
    "Verification",
    "check",
    "export_c",
    "load",
    "profile",
    "quantize",
    "query",
    "verify",
]
