"""The processors that code can be generated for: this one, and those known by name."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import replace

import llvmlite.binding as llvm

from dunnock.backends.cpu.arm_cores import ARM_CORES, arm_target, host_arm_features
from dunnock.backends.cpu.target import AVX2, AVX512, SSE, Dot, Target, is_aarch64
from dunnock.ir.errors import error, quoted

_NEEDED_FEATURES = {
    AVX512: {"avx512f", "avx512vl", "avx512bw", "avx512dq"},
    AVX2: {"avx2", "fma"},
    SSE: {"sse2"},
}

# LLVM aborts the process on a name that it does not know, and cannot be asked for its list.
_X86_CPUS = {
    AVX512: "x86-64-v4 skylake-avx512 cascadelake cooperlake icelake-client icelake-server tigerlake sapphirerapids "
    "emeraldrapids graniterapids znver4 znver5",
    AVX2: "x86-64-v3 haswell broadwell skylake alderlake raptorlake meteorlake znver1 znver2 znver3",
    SSE: "x86-64 x86-64-v2 nehalem westmere sandybridge ivybridge silvermont goldmont tremont",
}
_WITHOUT_VNNI = "x86-64-v4 skylake-avx512 x86-64-v3 haswell broadwell skylake znver1 znver2 znver3"
_LINUX_ON_ARM = "aarch64-unknown-linux-gnu"


def _chosen_cpu(runnable: Collection[str]) -> str | None:
    name = os.environ.get("DUNNOCK_CPU", "").strip().lower()
    if name and name not in runnable:
        raise error(
            f"DUNNOCK_CPU is {name!r}, which is not a CPU whose code this machine is known to run",
            f"unset it, or choose one of {quoted(runnable)}",
        )
    return name or None


def _arm_host(triple: str) -> Target:
    present = host_arm_features()
    if name := _chosen_cpu([name for name, core in ARM_CORES.items() if core.features <= present]):
        return arm_target(triple, name, ARM_CORES[name].features)
    return arm_target(triple, llvm.get_host_cpu_name(), present)


def _x86_host(triple: str) -> Target:
    features = llvm.get_host_cpu_features()
    present = {feature for feature, enabled in features.items() if enabled}
    units = [unit for unit, needed in _NEEDED_FEATURES.items() if needed <= present]
    if not units:
        raise error(f"the 'cpu' back end needs x86-64 or AArch64, but this is {triple}", "use backends=['reference']")
    runnable = {cpu: unit for unit in units for cpu in _X86_CPUS[unit].split()}
    name = _chosen_cpu(runnable)
    unit = runnable[name] if name else units[0]
    has_vnni = {AVX512: "avx512vnni", AVX2: "avxvnni"}.get(unit) in present and name not in _WITHOUT_VNNI.split()
    dot = Dot.VNNI if has_vnni else unit.dot
    if name:
        absent = ",".join(f"-{feature}" for feature in sorted(features.keys() - present))
        return Target(triple, name, absent, replace(unit, dot=dot))
    # Only AMD's cores have SSE4a. Intel's multiply bfloat16 in vectors no faster than float32, or at half its rate.
    has_bfloat_dot = unit == AVX512 and {"avx512bf16", "sse4a"} <= present
    return Target(
        triple, llvm.get_host_cpu_name(), features.flatten(), replace(unit, dot=dot, has_bfloat_dot=has_bfloat_dot)
    )


def host_target() -> Target:
    """This processor, or the one that `DUNNOCK_CPU` names."""
    triple = llvm.get_process_triple()
    return _arm_host(triple) if is_aarch64(triple) else _x86_host(triple)


_PORTABLE_TARGETS = {
    "x86-64-avx2": Target("x86_64-unknown-linux-gnu", "x86-64-v3", "", AVX2),
    "aarch64": arm_target(_LINUX_ON_ARM, "generic", set()),
    "aarch64-dotprod": arm_target(_LINUX_ON_ARM, "generic", {"dotprod"}),
    **{name: arm_target(_LINUX_ON_ARM, name, core.features) for name, core in ARM_CORES.items()},
}
TARGET_NAMES = ("host", *_PORTABLE_TARGETS)


def named_target(name: str) -> Target:
    if name not in TARGET_NAMES:
        raise error(f"there is no target called {name!r}", f"choose one of {quoted(TARGET_NAMES)}")
    return _PORTABLE_TARGETS.get(name) or host_target()
