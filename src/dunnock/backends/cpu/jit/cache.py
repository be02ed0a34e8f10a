"""Object code for kernels: from the disk cache, or else compiled on all cores."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from dunnock.backends import progress
from dunnock.backends.cache import user_cache
from dunnock.backends.cores import usable_cores
from dunnock.backends.cpu.jit.compiler import LLVM_VERSION, MOST_COMPILERS, compile_object
from dunnock.backends.cpu.target import Target
from dunnock.backends.release import release_mark

_SWITCH_SECONDS = 2e-4
"""A compiler needs the GIL between its calls to LLVM, and would wait 5 ms for it each time."""


def cached_objects(writers: Mapping[str, Callable[[str], str]], target: Target) -> dict[str, bytes]:
    """Object code by function name, in order. `writers` maps each description to what writes its IR, given its name."""
    objects: dict[str, bytes | Future[bytes]] = {}
    cache, setting = user_cache(), f"{release_mark()} {LLVM_VERSION} {target}"

    def compile_and_store(name: str, source: str) -> bytes:
        cache.store(name, code := compile_object(source, target))
        return code

    def report() -> None:
        progress.report(sum(isinstance(code, bytes) or code.done() for code in objects.values()), len(writers))

    # LLVM works without the GIL, so it compiles kernels while Python writes the next.
    compilers = ThreadPoolExecutor(min(usable_cores(), MOST_COMPILERS))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
    try:
        for description, write in writers.items():
            name = "k" + hashlib.sha256(f"{setting} {description}".encode()).hexdigest()[:32]
            objects[name] = cache.read(name) or compilers.submit(compile_and_store, name, write(name))
            report()
        ready = {}
        for name, code in objects.items():
            ready[name] = code if isinstance(code, bytes) else code.result()
            report()
        return ready
    finally:
        compilers.shutdown(cancel_futures=True)
        if interval > _SWITCH_SECONDS:
            sys.setswitchinterval(interval)
