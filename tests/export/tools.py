"""Builds and runs C programs, for the host and under emulation."""

import platform
import subprocess

from tests.needs import needs


def build_program(target, files, flags=()):
    """Gives the command that runs it."""
    is_foreign = target.startswith("aarch64") and platform.machine() != "aarch64"
    compiler = "aarch64-linux-gnu-gcc" if is_foreign else "gcc"
    # The older core would trap on a dot-product instruction.
    emulator = ["qemu-aarch64", "-cpu", "cortex-a76" if "dotprod" in target else "cortex-a53"] if is_foreign else []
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
