"""ONNX Runtime's enumerations. None of their members can change a result."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

_MEMBERS: dict[str, dict[str, int] | str] = {
    "ExecutionMode": "ORT_SEQUENTIAL ORT_PARALLEL",
    "ExecutionOrder": "DEFAULT PRIORITY_BASED MEMORY_EFFICIENT",
    "GraphOptimizationLevel": {
        "ORT_DISABLE_ALL": 0,
        "ORT_ENABLE_BASIC": 1,
        "ORT_ENABLE_EXTENDED": 2,
        "ORT_ENABLE_LAYOUT": 3,
        "ORT_ENABLE_ALL": 99,
    },
    "ModelPackageWriteMode": "PRESERVE DENSE",
    "OrtAllocatorType": {"INVALID": -1, "ORT_DEVICE_ALLOCATOR": 0, "ORT_ARENA_ALLOCATOR": 1},
    "OrtCompileApiFlags": "NONE ERROR_IF_NO_NODES_COMPILED ERROR_IF_OUTPUT_FILE_EXISTS",
    "OrtDeviceMemoryType": {"DEFAULT": 0, "HOST_ACCESSIBLE": 5},
    "OrtDeviceVendorId": {
        "NONE": 0,
        "AMD": 0x1002,
        "NVIDIA": 0x10DE,
        "ARM": 0x13B5,
        "MICROSOFT": 0x1414,
        "HUAWEI": 0x19E5,
        "QUALCOMM": 0x5143,
        "INTEL": 0x8086,
    },
    "OrtExecutionProviderDevicePolicy": (
        "DEFAULT PREFER_CPU PREFER_NPU PREFER_GPU MAX_PERFORMANCE MAX_EFFICIENCY MIN_OVERALL_POWER"
    ),
    "OrtHardwareDeviceType": "CPU GPU NPU",
    "OrtMemType": {"CPU_INPUT": -2, "CPU_OUTPUT": -1, "CPU": -1, "DEFAULT": 0},
    "OrtMemoryInfoDeviceType": "CPU GPU FPGA NPU",
    "OrtSparseFormat": {
        "ORT_SPARSE_UNDEFINED": 0,
        "ORT_SPARSE_COO": 1,
        "ORT_SPARSE_CSRC": 2,
        "ORT_SPARSE_BLOCK_SPARSE": 4,
    },
}

_make: Any = IntEnum
ENUMS: dict[str, Any] = {name: _make(name, members, start=0, module=__name__) for name, members in _MEMBERS.items()}
globals().update(ENUMS)  # Where pickle looks for them.
