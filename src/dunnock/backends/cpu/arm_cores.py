"""What is known of Arm's cores by name, so that one machine can compile for another."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Set
from dataclasses import dataclass, replace

from dunnock.backends.cpu.target import NEON, Dot, Target

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_CAPABILITIES = {
    "lse": (_AT_HWCAP, 8),
    "fullfp16": (_AT_HWCAP, 10),
    "rcpc": (_AT_HWCAP, 15),
    "dotprod": (_AT_HWCAP, 20),
    "rcpc-immo": (_AT_HWCAP, 26),
    "fptoint": (_AT_HWCAP2, 8),
    "i8mm": (_AT_HWCAP2, 13),
}
"""LLVM's name for each feature that its code may use, and the bit by which Linux reports it."""
_V8_0: frozenset[str] = frozenset()
_V8_2 = frozenset({"lse", "fullfp16", "rcpc", "dotprod"})
_V8_4 = _V8_2 | {"rcpc-immo"}
_V8_5 = _V8_4 | {"fptoint"}


@dataclass(frozen=True)
class ArmCore:
    """The caches and the memory are those of the usual board or server that holds the core."""

    features: frozenset[str]
    first_cache_kib: int = NEON.first_cache_bytes >> 10
    second_cache_kib: int = NEON.cache_bytes >> 10
    memory_rate: float = NEON.memory_rate


ARM_CORES = {
    "cortex-a53": ArmCore(_V8_0, 32, 256, 2.5),
    "cortex-a55": ArmCore(_V8_2, 32, 256, 4),
    "cortex-a57": ArmCore(_V8_0, 32, 512, 4),
    "cortex-a72": ArmCore(_V8_0, 32, 512, 4),
    "cortex-a76": ArmCore(_V8_2, 64, 512, 3),
    "cortex-a78": ArmCore(_V8_2, 64, 256, 4),
    "neoverse-n1": ArmCore(_V8_2, 64, 1024, 6),
    "neoverse-n2": ArmCore(_V8_5 | {"i8mm"}, 64, 1024, 6),
    "neoverse-v1": ArmCore(_V8_4 | {"i8mm"}, 64, 1024, 4),
    "neoverse-v2": ArmCore(_V8_5 | {"i8mm"}, 64, 1024, 4),
    "apple-m1": ArmCore(_V8_5, 128, 2048, 8),
}


def host_arm_features() -> frozenset[str]:
    """LLVM's own list leaves some of them out."""
    if sys.platform != "linux":
        return ARM_CORES["apple-m1"].features
    read = ctypes.CDLL(None).getauxval
    return frozenset(name for name, (word, bit) in _CAPABILITIES.items() if read(word) >> bit & 1)


def arm_target(triple: str, cpu: str, features: Set[str]) -> Target:
    """`cpu` is LLVM's name for the core. The code uses `features`, and nothing else that the name would allow."""
    core = ARM_CORES.get(cpu, ArmCore(_V8_0))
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
