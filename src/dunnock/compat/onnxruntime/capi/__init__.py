"""These modules are imported under two names, so they define nothing that must be one object."""

from . import _pybind_state as _pybind_state
from . import build_and_package_info as build_and_package_info
from . import onnxruntime_inference_collection as onnxruntime_inference_collection
from . import onnxruntime_pybind11_state as onnxruntime_pybind11_state
from . import onnxruntime_validation as onnxruntime_validation
