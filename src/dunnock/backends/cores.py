"""How many threads this process can keep busy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


def usable_cores(root: str | os.PathLike[str] = "/") -> int:
    """Those of its affinity, within a container's quota. That is rounded down, since spinning past it stalls all."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min([allowed, *_quotas(root)]), 1)


def _quotas(root: str | os.PathLike[str]) -> Iterator[int]:
    """Of its control groups and those above them, in versions 1 and 2. "max" and -1 mean that there is none."""
    groups = []
    with contextlib.suppress(OSError):
        groups = [line.split(":", 2) for line in _text(root, "proc/self/cgroup").splitlines()]
    for _, controllers, path in groups:
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        names = path.strip("/").split("/")
        for depth in range(len(names) + 1):
            folder = os.path.join(root, "sys/fs/cgroup", "cpu" if controllers else "", *names[:depth])
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join(_text(folder, file) for file in files).split())
                if quota > 0:
                    yield quota // period


def _text(folder: str | os.PathLike[str], name: str) -> str:
    with open(os.path.join(folder, name)) as file:
        return file.read()
