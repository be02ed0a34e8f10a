"""OpenHarmony's Neural Network Runtime. Its C calls are methods here, in snake case.

Out-parameters are returned, and a failure is a `DunnockError` whose `.code` is a `ReturnCode`.
"""

from dunnock.compat.nnrt.compilation import Compilation
from dunnock.compat.nnrt.devices import get_all_devices_id, get_name, get_type
from dunnock.compat.nnrt.enums import (
    DataType,
    DeviceType,
    Format,
    FuseType,
    OperationType,
    PerformanceMode,
    Priority,
    ReturnCode,
    TensorType,
)
from dunnock.compat.nnrt.executor import Executor
from dunnock.compat.nnrt.model import Model
from dunnock.compat.nnrt.tensors import TensorDesc

__all__ = [
    "Compilation",
    "DataType",
    "DeviceType",
    "Executor",
    "Format",
    "FuseType",
    "Model",
    "OperationType",
    "PerformanceMode",
    "Priority",
    "ReturnCode",
    "TensorDesc",
    "TensorType",
    "get_all_devices_id",
    "get_name",
    "get_type",
]
