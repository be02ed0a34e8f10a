"""The processors that code can be generated for: this one, and those known by name."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import llvmlite.binding as llvm

from dunnock.backends.cpu.identity import chosen_cpu
from dunnock.backends.cpu.named_cpus import ARM_CORES, X86_CPUS, arm_target, host_arm_features, x86_level
from dunnock.backends.cpu.target import AVX2, AVX512, SSE, Dot, Target, is_aarch64
from dunnock.ir.errors import error, quoted

_NEEDED_FEATURES = {
    AVX512: {"avx512f", "avx512vl", "avx512bw", "avx512dq"},
    AVX2: {"avx2", "fma", "f16c"},
    SSE: {"sse2"},
}

_UNITS = {"x86-64-v4": AVX512, "x86-64-v3": AVX2, "x86-64": SSE}
_LINUX_ON_X86 = "x86_64-unknown-linux-gnu"
_LINUX_ON_ARM = "aarch64-unknown-linux-gnu"


def _chosen_cpu(runnable: Collection[str]) -> str | None:
    name = chosen_cpu()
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
    named = {cpu: _UNITS[level.partition("+")[0]] for level, cpus in X86_CPUS.items() for cpu in cpus.split()}
    runnable = {cpu: unit for cpu, unit in named.items() if unit in units}
    name = _chosen_cpu(runnable)
    unit = runnable[name] if name else units[0]
    has_vnni = {AVX512: "avx512vnni", AVX2: "avxvnni"}.get(unit) in present and (
        not name or "vnni" in str(x86_level(name))
    )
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
    "x86-64-avx2": Target(_LINUX_ON_X86, "x86-64-v3", "", AVX2),
    "aarch64": arm_target(_LINUX_ON_ARM, "generic", set()),
    "aarch64-dotprod": arm_target(_LINUX_ON_ARM, "generic", {"dotprod"}),
    **{name: arm_target(_LINUX_ON_ARM, name, core.features) for name, core in ARM_CORES.items()},
}
TARGET_NAMES = ("host", *_PORTABLE_TARGETS)


def named_target(name: str) -> Target:
    if name not in TARGET_NAMES:
        raise error(f"there is no target called {name!r}", f"choose one of {quoted(TARGET_NAMES)}")
    return _PORTABLE_TARGETS.get(name) or host_target()


def target_of_cpu(cpu: str) -> tuple[str, Target]:
    """For another machine's cache: the name that it will look under, and the target."""
    if cpu in ARM_CORES:
        return cpu, _PORTABLE_TARGETS[cpu]
    if (level := x86_level(cpu)) is None:
        known = [*ARM_CORES, *" ".join(X86_CPUS.values()).split()]
        raise error(f"there is no CPU called {cpu!r}", f"choose one of {quoted(known)}")
    base, _, vnni = level.partition("+")
    unit = replace(_UNITS[base], dot=Dot.VNNI) if vnni else _UNITS[base]
    return level, Target(_LINUX_ON_X86, base, vnni and f"+{vnni}", unit)
