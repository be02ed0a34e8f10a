"""Builds and runs C programs, for the host and under emulation."""

import platform
import subprocess

from tests.needs import needs

EMULATED_CORES = {
    "aarch64": "cortex-a53",
    "aarch64-dotprod": "cortex-a76",
    "cortex-a53": "cortex-a53",
    "cortex-a55": "cortex-a76",
    "cortex-a72": "cortex-a72",
    "cortex-a76": "cortex-a76",
    "neoverse-v1": "max",
}
"""The oldest of QEMU's cores that runs each target's code, and so traps on any instruction that the target lacks."""


def build_program(target, files, flags=()):
    """Gives the command that runs it."""
    is_foreign = target in EMULATED_CORES and platform.machine() != "aarch64"
    compiler = "aarch64-linux-gnu-gcc" if is_foreign else "gcc"
    emulator = ["qemu-aarch64", "-cpu", EMULATED_CORES[target]] if is_foreign else []
    needs(compiler, *emulator[:1])
    program = files[0].with_name("program")
    subprocess.run(
        [
            compiler,
            "-O2",
            "-Wall",
            "-Werror",
            *flags,
            *files,
            "-o",
            program,
            "-lm",
            "-lpthread",
            *["-static"] * is_foreign,
        ],
        check=True,
    )
    return [*emulator, program]


def run_built(command, data=b"", arguments=()):
    return subprocess.run([*command, *arguments], input=data, capture_output=True, timeout=600)


def run_program(target, files, data=b"", arguments=(), flags=()):
    return run_built(build_program(target, files, flags), data, arguments)
