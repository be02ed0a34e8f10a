"""Runs one marked inference under qemu-user, ours or a peer's, and gives its cost."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import dunnock
from benchmarks.arm.cycles import Cost, cost_of
from benchmarks.runtimes import Arrays

HERE = Path(__file__).parent
GUEST = HERE.parent.parent / ".cache" / "arm"


def _plugin() -> Path:
    if not (plugin := GUEST / "blocks.so").exists():
        GUEST.mkdir(parents=True, exist_ok=True)
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", HERE / "blocks.c", "-o", plugin], check=True)
    return plugin


def our_run(model: dunnock.Model, inputs: Arrays, core: str, precision: str) -> tuple[Cost, bytes]:
    """The cost and the outputs of an export, which holds a session's kernels and spares emulating LLVM."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        made = dunnock.export_c(model, folder, target=core, precision=precision)
        program, counts = folder / "program", folder / "counts"
        files = made.example, HERE / "marked.c", made.object_file
        flags = "-O1", "-static", "-Wl,--wrap=model_run", "-lm", "-lpthread"
        subprocess.run(["aarch64-linux-gnu-gcc", *files, "-o", program, *flags], check=True)
        # QEMU 7 has no A55, whose instructions are the A76's.
        command = ["qemu-aarch64", "-cpu", core.replace("a55", "a76"), "-plugin", _plugin(), program]
        data = b"".join(inputs[info.name].tobytes() for info in model.inputs)
        outputs = subprocess.check_output(command, input=data, env=os.environ | {"BLOCKS_OUT": str(counts)})
        return cost_of(counts.read_text(), core), outputs


def _counts_of(path: Path, core: str) -> Path:
    return GUEST / f"{path.stem}.{core}.counts"


def count_peers(jobs: Mapping[Path, Arrays], core: str) -> None:
    """One emulated Python takes them all. The counts are kept, since they are slow to take and never change."""
    if not (paths := [path for path in jobs if not _counts_of(path, core).exists()]):
        return
    if not (GUEST / "python").exists():
        subprocess.run([HERE / "setup.sh", GUEST, "ai-edge-litert", "onnxruntime"], check=True)
    with tempfile.TemporaryDirectory() as name:
        counts, arguments = Path(name) / "counts", []
        for path in paths:
            np.savez(inputs := Path(name) / f"{path.stem}.npz", **jobs[path])
            arguments += [path, inputs]
        settings = {"CORE": core, "QEMU_ARGS": f"-plugin {_plugin()}", "BLOCKS_OUT": str(counts)}
        subprocess.run([GUEST / "python", HERE / "peer.py", *arguments], env=os.environ | settings, check=True)
        for path, text in zip(paths, counts.read_text().split("end\n")):
            _counts_of(path, core).write_text(text)


def peer_cost(path: Path, core: str) -> Cost:
    """After `count_peers`."""
    return cost_of(_counts_of(path, core).read_text(), core)
