"""Each back end that can start is a device. Id 0 stands for the first, which is the CPU."""

from __future__ import annotations

import zlib
from importlib.metadata import version

from dunnock.backends.registry import describe_devices
from dunnock.compat.nnrt.enums import DeviceType, ReturnCode
from dunnock.compat.nnrt.errors import refusal

_TYPES = {"cpu": DeviceType.CPU, "reference": DeviceType.OTHERS, "opencl": DeviceType.GPU}


def _id_of(name: str) -> int:
    return zlib.crc32(name.encode())


def _devices() -> dict[int, str]:
    names = (str(device["backend"]) for device in describe_devices() if "reason" not in device)
    return {_id_of(name): name for name in names}


def _name_of(device_id: int, code: ReturnCode) -> str:
    if device_id in (0, _id_of("cpu")):
        return "cpu"
    if not isinstance(device_id, int) or device_id not in (devices := _devices()):
        raise refusal(code, f"there is no device {device_id!r}", "take an id from get_all_devices_id")
    return devices[device_id]


def backends_of(device_id: int) -> list[str]:
    """A model runs on one device. Both of these compute on the CPU."""
    name = _name_of(device_id, ReturnCode.FAILED)
    return ["cpu", "reference"] if name == "cpu" else [name]


def get_all_devices_id() -> list[int]:
    return list(_devices())


def get_name(device_id: int) -> str:
    return f"{_name_of(device_id, ReturnCode.FAILED)}_dunnock_{version('dunnock')}"


def get_type(device_id: int) -> DeviceType:
    return _TYPES.get(_name_of(device_id, ReturnCode.INVALID_PARAMETER).partition(":")[0], DeviceType.ACCELERATOR)
