"""From kernels' text to a built program, by way of the disk cache."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import pyopencl as cl

from dunnock.backends.cache import user_cache
from dunnock.backends.opencl.device import Device, driver_failures
from dunnock.backends.opencl.expressions import PRELUDE
from dunnock.backends.opencl.source import NAME, Source


def _from_source(device: Device, text: str, options: list[str]) -> Any:
    return cl.Program(device.context, text).build(options, cache_dir=False)


class Built:
    """Equal kernels are built once."""

    def __init__(self, device: Device, sources: Sequence[Source], *, is_kept: bool = True) -> None:
        self._device, texts = device, dict.fromkeys(source.text() for source in sources)
        self._names = {text: f"k{number}" for number, text in enumerate(texts)}
        text = PRELUDE + "".join(text.replace(NAME, name) for text, name in self._names.items())
        division = "-cl-fp32-correctly-rounded-divide-sqrt" if device.limits.divides_exactly else "-DDIVIDES_ROUGHLY"
        options = ["-cl-std=CL1.2", "-w", division, *["-DHAS_FMA"] * device.limits.has_fma]
        entry = sha256(f"{device.identity} {options} {text}".encode()).hexdigest()
        with driver_failures("to build the kernels"):
            if (binary := user_cache().read(entry)) is not None:
                with contextlib.suppress(cl.Error):  # A driver may refuse its own binaries after an update.
                    self._program = cl.Program(device.context, [device.handle], [binary]).build(options)
                    return
            self._program = _from_source(device, text, options)
            if is_kept:
                user_cache().store(entry, bytes(self._program.get_info(cl.program_info.BINARIES)[0]))

    def kernel(self, source: Source) -> Any:
        return cl.Kernel(self._program, self._names[source.text()])

    def fits(self, source: Source) -> bool:
        """A kernel that needs many registers may be limited to a smaller group than the device is."""
        with driver_failures("to build the kernels"):
            asked = cl.kernel_work_group_info.WORK_GROUP_SIZE
            return bool(source.group <= self.kernel(source).get_work_group_info(asked, self._device.handle))
