"""These modules are imported under two names, so they define nothing that must be one object."""

from dunnock.compat.onnxruntime.capi import _pybind_state as _pybind_state
from dunnock.compat.onnxruntime.capi import build_and_package_info as build_and_package_info
from dunnock.compat.onnxruntime.capi import onnxruntime_inference_collection as onnxruntime_inference_collection
from dunnock.compat.onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
from dunnock.compat.onnxruntime.capi import onnxruntime_validation as onnxruntime_validation
