"""Object code for kernels: from the disk cache, or else compiled."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from dunnock.backends import cache
from dunnock.backends.cpu.jit.compiler import LLVM_VERSION, compile_object
from dunnock.backends.cpu.target import Target


@functools.cache
def _generator_digest() -> str:
    """Of the source that writes kernels, so that an upgrade or an edit never meets stale code."""
    package = Path(__file__).parents[3]
    files = sorted(
        file for part in ("backends/cpu", "backends/lowering", "ir", "ops") for file in (package / part).rglob("*.py")
    )
    files.append(package / "backends/protocol.py")
    return hashlib.sha256(b"".join(file.read_bytes() for file in files) + LLVM_VERSION.encode()).hexdigest()


def cached_objects(writers: Mapping[str, Callable[[str], str]], target: Target) -> dict[str, bytes]:
    """Object code by function name, in order. `writers` maps each description to what writes its IR, given its name."""
    objects: dict[str, bytes | Future[bytes]] = {}
    # LLVM works without the GIL, so it compiles one kernel while Python writes the next.
    with ThreadPoolExecutor(1) as compiler:
        for description, write in writers.items():
            name = cache.name_of(f"{_generator_digest()} {target} {description}")
            objects[name] = cache.read(name) or compiler.submit(_compile_and_store, name, write(name), target)
    return {name: code if isinstance(code, bytes) else code.result() for name, code in objects.items()}


def _compile_and_store(name: str, source: str, target: Target) -> bytes:
    cache.store(name, code := compile_object(source, target))
    return code
