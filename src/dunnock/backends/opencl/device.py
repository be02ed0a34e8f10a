"""Finds devices, and words the driver's failures."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyopencl as cl

from dunnock.ir.errors import error, quoted

_INSTALL = "install the device's OpenCL driver, or for tests Debian's pocl-opencl-icd"
_started_in: list[int] = []


@dataclass(frozen=True)
class Limits:
    """All that a kernel knows of the device."""

    group: int
    local_bytes: int
    has_local_memory: bool
    """Whether that is faster than its caches. On Mali and on CPUs it is not."""
    has_doubles: bool
    divides_exactly: bool
    units: int
    has_fma: bool
    is_cpu: bool
    """Its vectors are the processor's own. A GPU's are only wide loads, and each lane takes a register."""


@contextlib.contextmanager
def driver_failures(doing: str) -> Iterator[None]:
    if _started_in and _started_in[0] != os.getpid():
        raise error(
            "OpenCL cannot be used in a forked child of a process that has used it", "start the child by 'spawn'"
        )
    try:
        yield
    except cl.Error as failure:
        is_full = isinstance(failure, cl.MemoryError) or "OUT_OF_" in str(failure)
        remedy = "use smaller inputs, or free the device's memory" if is_full else "update the driver"
        raise error(f"OpenCL failed {doing}: {str(failure)[:2000].strip()}", f"{remedy}, or use 'cpu'") from None


class Device:
    def __init__(self, handle: Any) -> None:
        self.handle, self.name = handle, str(handle.name).strip()
        self.identity = f"{handle.platform.name} {handle.platform.version} {self.name} {handle.driver_version}"
        self.is_gpu = bool(handle.type & cl.device_type.GPU)
        self.memory_bytes, self.most_block_bytes = int(handle.global_mem_size), int(handle.max_mem_alloc_size)
        self.limits = Limits(
            group=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
            local_bytes=handle.local_mem_size,
            has_local_memory=handle.local_mem_type == cl.device_local_mem_type.LOCAL,
            has_doubles="cl_khr_fp64" in handle.extensions.split(),
            divides_exactly=bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
            units=handle.max_compute_units,
            has_fma=bool(handle.single_fp_config & cl.device_fp_config.FMA),
            is_cpu=bool(handle.type & cl.device_type.CPU) and not self.is_gpu,
        )

    @functools.cached_property
    def context(self) -> Any:
        return cl.Context([self.handle])

    def description(self) -> dict[str, str | int]:
        return {
            "name": self.name,
            "platform": self.handle.platform.name,
            "driver": self.handle.driver_version,
            "memory_bytes": self.memory_bytes,
            "largest_block_bytes": self.most_block_bytes,
            "compute_units": self.limits.units,
            "local_memory_bytes": self.limits.local_bytes if self.limits.has_local_memory else 0,
            "arithmetic": "fma" if self.limits.has_fma else "mad",
            "division": "exact" if self.limits.divides_exactly else "rough",
            "largest_work_group": self.limits.group,
            "types": "float32, float16 storage, integers" + (", float64" if self.limits.has_doubles else ""),
        }


@functools.cache
def all_devices() -> tuple[Device, ...]:
    with driver_failures("to list its devices"):
        try:
            platforms = cl.get_platforms()
        except cl.LogicError:
            raise error("there is no OpenCL platform", _INSTALL) from None
        _started_in.append(os.getpid())
        found = tuple(Device(handle) for platform in platforms for handle in platform.get_devices() if handle.available)
    if not found:
        raise error("there is no OpenCL device", _INSTALL)
    return found


def choose_device(wanted: str) -> Device:
    """By its number, or by a part of its name or its platform's. With neither, the first GPU."""
    devices = all_devices()
    if not wanted:
        return max(devices, key=lambda device: device.is_gpu)
    for number, device in enumerate(devices):
        if wanted == str(number) or (not wanted.isdecimal() and wanted.lower() in device.identity.lower()):
            return device
    listed = quoted(f"opencl:{number} ({device.name})" for number, device in enumerate(devices))
    raise error(f"there is no OpenCL device {wanted!r}", f"choose one of {listed}")
