"""Names this processor without LLVM, so that a cached program can be found, and only by a core that it was made for."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator

_HARDWARE_CAPABILITIES = 16, 26
_NAMING_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part")
_V2 = frozenset({"cx16", "lahf_lm", "popcnt", "sse4_1", "sse4_2", "ssse3"})
_V3 = _V2 | {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
X86_LEVELS = {
    "x86-64-v4+avx512vnni": _V4 | {"avx512_vnni"},
    "x86-64-v4": _V4,
    "x86-64-v3+avxvnni": _V3 | {"avx_vnni"},
    "x86-64-v3": _V3,
    "x86-64": frozenset[str](),
}
"""What a program for a named x86 CPU is compiled for, best first, with the flags of /proc/cpuinfo that it needs."""


def chosen_cpu() -> str:
    return os.environ.get("DUNNOCK_CPU", "").strip().lower()


def _described() -> dict[str, set[str]]:
    """The values of each field. A board may have cores of two kinds, but an x86's first core speaks for all."""
    fields: dict[str, set[str]] = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo", "rb") as lines:
        for line in lines:
            name, _, values = (part.strip() for part in line.decode("latin-1").partition(":"))
            if name in _NAMING_FIELDS:
                fields.setdefault(name, set()).update(values.split())
            if name == "flags":
                break
    return fields


def _is_arm() -> bool:
    return os.uname().machine == "aarch64"


def host_name() -> str | None:
    """All that decides the code which this machine compiles for itself. None where the system does not tell."""
    if not (fields := _described()):
        return None
    capabilities = [ctypes.CDLL(None).getauxval(word) for word in _HARDWARE_CAPABILITIES if _is_arm()]
    return repr((chosen_cpu(), os.uname().machine, capabilities, {name: sorted(fields[name]) for name in fields}))


def matching_names() -> Iterator[str]:
    """The names that `dunnock compile --cpu` files this machine's programs under."""
    from dunnock.backends.cpu.named_cpus import ARM_CORES, host_arm_features, x86_level

    fields, chosen = _described(), chosen_cpu()
    if not _is_arm():
        levels = [level for level, needed in X86_LEVELS.items() if needed <= fields.get("flags", set())]
        yield from [level for level in levels if level == x86_level(chosen)] if chosen else levels[:1]
        return
    present = host_arm_features()
    runnable = {name: core for name, core in ARM_CORES.items() if core.features <= present}
    # An emulator may name no part, and then the features must do.
    by_part = [name for name, core in runnable.items() if f"{core.part:#05x}" in fields.get("CPU part", ())]
    alike = by_part or [name for name, core in runnable.items() if core.features == present]
    yield from [name for name in runnable if name == chosen] if chosen else reversed(alike)
