"""What is known of CPUs by name, so that one machine can compile for another."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Set
from dataclasses import dataclass, replace

from dunnock.backends.cpu.target import NEON, Dot, Target

AT_HWCAP, AT_HWCAP2 = 16, 26
_CAPABILITIES = {
    "lse": (AT_HWCAP, 8),
    "fullfp16": (AT_HWCAP, 10),
    "rcpc": (AT_HWCAP, 15),
    "dotprod": (AT_HWCAP, 20),
    "rcpc-immo": (AT_HWCAP, 26),
    "fptoint": (AT_HWCAP2, 8),
    "i8mm": (AT_HWCAP2, 13),
}
"""LLVM's name for each feature that its code may use, and the bit by which Linux reports it."""
_V8_0: frozenset[str] = frozenset()
_V8_2 = frozenset({"lse", "fullfp16", "rcpc", "dotprod"})
_V8_4 = _V8_2 | {"rcpc-immo"}
_V8_5 = _V8_4 | {"fptoint"}


@dataclass(frozen=True)
class ArmCore:
    """The caches and the memory are those of the usual board or server that holds the core."""

    part: int
    """As /proc/cpuinfo numbers it."""
    features: frozenset[str]
    first_cache_kib: int = NEON.first_cache_bytes >> 10
    second_cache_kib: int = NEON.cache_bytes >> 10
    memory_rate: float = NEON.memory_rate


ARM_CORES = {
    "cortex-a53": ArmCore(0xD03, _V8_0, 32, 256, 2.5),
    "cortex-a55": ArmCore(0xD05, _V8_2, 32, 256, 4),
    "cortex-a57": ArmCore(0xD07, _V8_0, 32, 512, 4),
    "cortex-a72": ArmCore(0xD08, _V8_0, 32, 512, 4),
    "cortex-a76": ArmCore(0xD0B, _V8_2, 64, 512, 3),
    "cortex-a78": ArmCore(0xD41, _V8_2, 64, 256, 4),
    "neoverse-n1": ArmCore(0xD0C, _V8_2, 64, 1024, 6),
    "neoverse-n2": ArmCore(0xD49, _V8_5 | {"i8mm"}, 64, 1024, 6),
    "neoverse-v1": ArmCore(0xD40, _V8_4 | {"i8mm"}, 64, 1024, 4),
    "neoverse-v2": ArmCore(0xD4F, _V8_5 | {"i8mm"}, 64, 1024, 4),
    "apple-m1": ArmCore(0x023, _V8_5, 128, 2048, 8),
}


def host_arm_features() -> frozenset[str]:
    """LLVM's own list leaves some of them out."""
    if sys.platform != "linux":
        return ARM_CORES["apple-m1"].features
    read = ctypes.CDLL(None).getauxval
    return frozenset(name for name, (word, bit) in _CAPABILITIES.items() if read(word) >> bit & 1)


def arm_target(triple: str, cpu: str, features: Set[str]) -> Target:
    """`cpu` is LLVM's name for the core. The code uses `features`, and nothing else that the name would allow."""
    core = ARM_CORES.get(cpu, ArmCore(0, _V8_0))
    unit = replace(
        NEON,
        dot=Dot.I8MM if "i8mm" in features else Dot.SDOT if "dotprod" in features else Dot.WIDENING,
        has_half_arithmetic="fullfp16" in features,
        converts_quickly="dotprod" not in features or cpu == "cortex-a55",  # Later cores convert at a quarter rate.
        first_cache_bytes=core.first_cache_kib << 10,
        cache_bytes=core.second_cache_kib << 10,
        memory_rate=core.memory_rate,
    )
    switches = (f"{'+' if name in features else '-'}{name}" for name in _CAPABILITIES)
    return Target(triple, cpu, ",".join(["+neon", "-sve", "-sha3", *switches]), unit)


# LLVM aborts the process on a name that it does not know, and cannot be asked for its list.
X86_CPUS = {
    "x86-64-v4+avx512vnni": "cascadelake cooperlake icelake-client icelake-server tigerlake sapphirerapids "
    "emeraldrapids graniterapids znver4 znver5",
    "x86-64-v4": "x86-64-v4 skylake-avx512",
    "x86-64-v3+avxvnni": "alderlake raptorlake meteorlake",
    "x86-64-v3": "x86-64-v3 haswell broadwell skylake znver1 znver2 znver3",
    "x86-64": "x86-64 x86-64-v2 nehalem westmere sandybridge ivybridge silvermont goldmont tremont",
}
"""By the level of features that kernels tell apart."""


def x86_level(cpu: str) -> str | None:
    return next((level for level, names in X86_CPUS.items() if cpu in names.split()), None)
