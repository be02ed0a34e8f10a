"""Back ends by name."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from dunnock.backends.protocol import Backend, Options
from dunnock.backends.reference import ReferenceBackend
from dunnock.ir.errors import error, quoted


def _cpu(options: Options) -> Backend:
    from dunnock.backends.cpu.backend import CpuBackend  # LLVM costs 40 MB, so only its users import it.

    return CpuBackend(options)


_FACTORIES: dict[str, Callable[[Options], Backend]] = {"cpu": _cpu, "reference": ReferenceBackend}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def create_backends(names: Sequence[str], options: Options) -> list[Backend]:
    remedy = f"give a list of one or more of {quoted(_FACTORIES)}, such as backends=['cpu', 'reference']"
    if isinstance(names, str) or not isinstance(names, Sequence) or not names:
        raise error(f"backends must be a list of names, but is {names!r}", remedy)
    if unknown := [name for name in names if not isinstance(name, str) or name not in _FACTORIES]:
        raise error(f"there is no back end called {quoted(unknown)}", remedy)
    return [_FACTORIES[name](options) for name in dict.fromkeys(names)]


def describe_devices() -> list[dict[str, str | int]]:
    backends = create_backends(list(_FACTORIES), Options(threads=usable_cores()))
    return [{"backend": backend.name, **device} for backend in backends for device in backend.devices()]
