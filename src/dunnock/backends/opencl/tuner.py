"""Times each kernel's choices on the device, and keeps the fastest under the device's and the driver's names."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from hashlib import sha256

from dunnock.backends.cache import user_cache
from dunnock.backends.opencl.building import Built
from dunnock.backends.opencl.device import Device
from dunnock.backends.opencl.source import Source
from dunnock.backends.opencl.steps import Group, Step
from dunnock.ir.errors import DunnockError

_MOST_TRIED = {"gemm": 7}
_USUALLY_TRIED, _ROUNDS = 3, 3
_MARGIN = 0.95
"""Another choice must beat the default by this much, since times are noisy."""


def is_wanted() -> bool:
    return os.environ.get("DUNNOCK_OPENCL_TUNE", "0").strip() not in ("", "0")


def _entry(device: Device, step: Step) -> str:
    return sha256(f"tuned {device.identity} {step.sources(step.choices[0]).text()}".encode()).hexdigest()


def recorded(device: Device, step: Step) -> Group | None:
    found = user_cache().read(_entry(device, step))
    return next((choice for choice in step.choices if repr(choice).encode() == found), None)


def tune(device: Device, steps: Sequence[Step], launcher: Callable[[Built, Step, Source], Callable[[], None]]) -> None:
    """`launcher` gives a function that runs a kernel and waits for it."""
    waiting = {_entry(device, s): s for s in steps if s.index_extent is None and recorded(device, s) is None}
    best: dict[str, tuple[float, Group]] = {}
    for place in range(max(_MOST_TRIED.values())):
        tried = {
            entry: step.choices[place]
            for entry, step in waiting.items()
            if place < min(len(step.choices), _MOST_TRIED.get(step.kind, _USUALLY_TRIED))
        }
        if not tried:
            break
        sources = {entry: waiting[entry].sources(choice) for entry, choice in tried.items()}
        try:
            built = Built(device, list(sources.values()), is_kept=False)
        except DunnockError:  # A choice that this driver cannot build is no candidate.
            continue
        for entry, source in sources.items():
            seconds = _seconds(launcher(built, waiting[entry], source)) if built.fits(source) else math.inf
            if entry not in best or seconds < _MARGIN * best[entry][0]:
                best[entry] = seconds, tried[entry]
    for entry, (_, choice) in best.items():
        user_cache().store(entry, repr(choice).encode())


def _seconds(launch: Callable[[], None]) -> float:
    times = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        launch()
        times.append(time.perf_counter() - start)
    return min(times[1:])
