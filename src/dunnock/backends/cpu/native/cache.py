"""Object files on disk, under a digest of all that their code depends on. The folder can be deleted at any time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import platformdirs

from dunnock.backends.cpu.native.compiler import LLVM_VERSION, compile_object
from dunnock.backends.cpu.target import Target

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("DUNNOCK_CACHE_DIR") or platformdirs.user_cache_dir("dunnock")).expanduser()


@functools.cache
def _generator_digest() -> str:
    """Of the source that writes kernels, so that an upgrade or an edit never meets stale code."""
    package = Path(__file__).parents[3]
    files = sorted(file for part in ("backends/cpu", "ir", "ops") for file in (package / part).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files) + LLVM_VERSION.encode()).hexdigest()


def cached_objects(writers: Mapping[str, Callable[[str], str]], target: Target) -> dict[str, bytes]:
    """Object code by function name, in order. `writers` maps each description to what writes its IR, given its name."""
    objects: dict[str, bytes | Future[bytes]] = {}
    # LLVM works without the GIL, so it compiles one kernel while Python writes the next.
    with ThreadPoolExecutor(1) as compiler:
        for description, write in writers.items():
            name = "k" + hashlib.sha256(f"{_generator_digest()} {target} {description}".encode()).hexdigest()[:32]
            objects[name] = _read(name) or compiler.submit(_compile_and_store, name, write(name), target)
    return {name: code if isinstance(code, bytes) else code.result() for name, code in objects.items()}


def _read(name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = (cache_folder() / f"{name}.kernel").read_bytes()
        # Linking a damaged file would crash, or worse, run.
        if stored[:_DIGEST_BYTES] == _checksum(name, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    return None


def _compile_and_store(name: str, source: str, target: Target) -> bytes:
    code, path = compile_object(source, target), cache_folder() / f"{name}.kernel"
    with contextlib.suppress(OSError):  # A device with a read-only disk compiles each time.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(_checksum(name, code) + code)
        draft.replace(path)
    return code


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
