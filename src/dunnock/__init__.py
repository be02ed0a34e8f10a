"""Runs neural networks on the device. The names in `__all__` are the public interface; all else is internal."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dunnock.api.builder import GraphBuilder as GraphBuilder
    from dunnock.api.builder.tensor import Tensor as Tensor
    from dunnock.api.exporting import Export as Export
    from dunnock.api.exporting import export_c as export_c
    from dunnock.api.loading import load as load
    from dunnock.api.model import Model as Model
    from dunnock.api.queries import Report as Report
    from dunnock.api.queries import query as query
    from dunnock.debugging.checking import check as check
    from dunnock.debugging.profiling import Profile as Profile
    from dunnock.debugging.profiling import ProfiledStep as ProfiledStep
    from dunnock.debugging.profiling import profile as profile
    from dunnock.debugging.verifying import LayerError as LayerError
    from dunnock.debugging.verifying import Verification as Verification
    from dunnock.debugging.verifying import verify as verify
    from dunnock.ir.errors import DunnockError as DunnockError
    from dunnock.ir.errors import Problem as Problem
    from dunnock.ir.info import TensorInfo as TensorInfo
    from dunnock.ir.types import Quantization as Quantization
    from dunnock.quantization.quantizer import quantize as quantize
    from dunnock.quantization.report import QuantizationReport as QuantizationReport
    from dunnock.runtime.compiled_graph import MemoryUse as MemoryUse
    from dunnock.runtime.placement import Fallback as Fallback
    from dunnock.runtime.placement import Placement as Placement
    from dunnock.runtime.session import Session as Session

_HOMES = {
    "DunnockError": "ir.errors",
    "Export": "api.exporting",
    "Fallback": "runtime.placement",
    "GraphBuilder": "api.builder",
    "LayerError": "debugging.verifying",
    "MemoryUse": "runtime.compiled_graph",
    "Model": "api.model",
    "Placement": "runtime.placement",
    "Problem": "ir.errors",
    "Profile": "debugging.profiling",
    "ProfiledStep": "debugging.profiling",
    "Quantization": "ir.types",
    "QuantizationReport": "quantization.report",
    "Report": "api.queries",
    "Session": "runtime.session",
    "Tensor": "api.builder.tensor",
    "TensorInfo": "ir.info",
    "Verification": "debugging.verifying",
    "check": "debugging.checking",
    "export_c": "api.exporting",
    "load": "api.loading",
    "profile": "debugging.profiling",
    "quantize": "quantization.quantizer",
    "query": "api.queries",
    "verify": "debugging.verifying",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]


if not TYPE_CHECKING:  # It would hide every misspelt name from mypy.

    def __getattr__(name: str) -> object:
        """Each name is imported on first use, since a small board takes seconds to import them all."""
        if name not in _HOMES:
            raise AttributeError(f"module 'dunnock' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"dunnock.{_HOMES[name]}"), name)
        return globals()[name]
