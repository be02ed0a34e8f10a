"""The processors that code can be generated for: this one, and those known by name."""

from __future__ import annotations

import ctypes
import os
import sys
from dataclasses import replace

import llvmlite.binding as llvm

from dunnock.backends.cpu.target import AVX2, AVX512, NEON, SSE, Dot, Target, VectorUnit, is_aarch64
from dunnock.ir.errors import error, quoted

_NEEDED_FEATURES = {
    AVX512: {"avx512f", "avx512vl", "avx512bw", "avx512dq"},
    AVX2: {"avx2", "fma"},
    SSE: {"sse2"},
}

# LLVM aborts the process on a name that it does not know, and cannot be asked for its list.
_NAMED_CPUS = {
    AVX512: "x86-64-v4 skylake-avx512 cascadelake cooperlake icelake-client icelake-server tigerlake sapphirerapids "
    "emeraldrapids graniterapids znver4 znver5",
    AVX2: "x86-64-v3 haswell broadwell skylake alderlake raptorlake meteorlake znver1 znver2 znver3",
    SSE: "x86-64 x86-64-v2 nehalem westmere sandybridge ivybridge silvermont goldmont tremont",
    NEON: "cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a76 cortex-a78 neoverse-n1 neoverse-n2 neoverse-v1 "
    "neoverse-v2 apple-m1",
}
_NAMED_WITHOUT_DOT = (
    "x86-64-v4 skylake-avx512 x86-64-v3 haswell broadwell skylake znver1 znver2 znver3 cortex-a53 cortex-a57 cortex-a72"
)
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


def _best_dot(unit: VectorUnit, present: set[str]) -> Dot:
    if unit == NEON:
        # LLVM's list of features leaves this one out. Every Apple core has it.
        has_dot = sys.platform != "linux" or ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP
        return Dot.SDOT if has_dot else unit.dot
    return Dot.VNNI if {AVX512: "avx512vnni", AVX2: "avxvnni"}.get(unit) in present else unit.dot


def _target(triple: str, cpu: str, features: str, unit: VectorUnit, dot: Dot) -> Target:
    return Target(triple, cpu, f"{features},+dotprod" if dot is Dot.SDOT else features, replace(unit, dot=dot))


def host_target() -> Target:
    """This processor, or the one that `DUNNOCK_CPU` names."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    present = {feature for feature, enabled in features.items() if enabled}
    # Every AArch64 core has NEON, even where the system lists no features.
    units = [NEON] if is_aarch64(triple) else [unit for unit, needed in _NEEDED_FEATURES.items() if needed <= present]
    if not units:
        raise error(f"the 'cpu' back end needs x86-64 or AArch64, but this is {triple}", "use backends=['reference']")
    if not (name := os.environ.get("DUNNOCK_CPU", "").strip().lower()):
        unit = replace(units[0], has_bfloat_dot=units[0] == AVX512 and "avx512bf16" in present)
        return _target(triple, llvm.get_host_cpu_name(), features.flatten(), unit, _best_dot(units[0], present))
    runnable = {cpu: unit for unit in units for cpu in _NAMED_CPUS[unit].split()}
    if name not in runnable:
        raise error(
            f"DUNNOCK_CPU is {name!r}, which is not a CPU whose code this machine is known to run",
            f"unset it, or choose one of {quoted(runnable)}",
        )
    absent = ",".join(f"-{feature}" for feature in sorted(features.keys() - present))
    unit = runnable[name]
    return _target(
        triple, name, absent, unit, unit.dot if name in _NAMED_WITHOUT_DOT.split() else _best_dot(unit, present)
    )


_PORTABLE_TARGETS = {
    "x86-64-avx2": Target("x86_64-unknown-linux-gnu", "x86-64-v3", "", AVX2),
    "aarch64": Target("aarch64-unknown-linux-gnu", "generic", "+neon", NEON),
    "aarch64-dotprod": _target("aarch64-unknown-linux-gnu", "generic", "+neon", NEON, Dot.SDOT),
}
TARGET_NAMES = ("host", *_PORTABLE_TARGETS)


def named_target(name: str) -> Target:
    if name not in TARGET_NAMES:
        raise error(f"there is no target called {name!r}", f"choose one of {quoted(TARGET_NAMES)}")
    return _PORTABLE_TARGETS.get(name) or host_target()
