"""Providers, devices and allocators, of which there is one each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dunnock.compat.ort import refused
from dunnock.compat.ort.enums import ENUMS
from dunnock.compat.ort.errors import bad_call
from dunnock.compat.refusals import refusal

PROVIDER = "CPUExecutionProvider"
_OTHER_PROVIDERS = (
    "Tensorrt CUDA MIGraphX OpenVINO Dnnl VitisAI QNN Nnapi VSINPU Js CoreML Dml Rknpu WebNN WebGpu Xnnpack CANN Azure"
)


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_all_providers() -> list[str]:
    """Programs check a name against these before they ask whether it is available."""
    return [*(f"{name}ExecutionProvider" for name in _OTHER_PROVIDERS.split()), PROVIDER]


def get_device() -> str:
    return "CPU"


def get_ep_devices() -> list[Any]:
    """Those to choose among with `add_provider_for_devices`."""
    return []


def check_is_cpu(device: str) -> None:
    if device != "cpu":
        raise bad_call(f"there is no device {device!r}", refused.ONLY_THE_CPU)


class OrtDevice:
    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        check_is_cpu(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    device_type = device_mem_type = device_vendor_id = device_id


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str = "Cpu"
    allocator_type: Any = ENUMS["OrtAllocatorType"].ORT_DEVICE_ALLOCATOR
    device_id: int = 0
    mem_type: Any = ENUMS["OrtMemType"].DEFAULT

    device_mem_type = ENUMS["OrtDeviceMemoryType"].DEFAULT
    device_vendor_id = 0
    create_v2 = staticmethod(refusal("OrtMemoryInfo.create_v2", refused.ONLY_THE_CPU))


class OrtArenaCfg:
    """Accepted, and unused: a session's memory is planned ahead."""

    max_mem = 0
    arena_extend_strategy = initial_chunk_size_bytes = initial_growth_chunk_size_bytes = -1
    max_dead_bytes_per_chunk = max_power_of_two_extend_bytes = -1

    def __init__(self, *settings: object) -> None:
        pass
