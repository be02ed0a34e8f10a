import dataclasses
from importlib.util import find_spec

import pytest

from dunnock.backends.cpu import backend as cpu_backend
from dunnock.backends.cpu.jit.targets import host_target
from dunnock.backends.cpu.target import AVX2, AVX512, NEON, Dot
from dunnock.backends.protocol import Options
from dunnock.backends.registry import create_backends
from tests.backends.fences import FencedBackend
from tests.needs import are_tools_required

# They are slow tests, and cannot be imported with only what the quick ones need.
collect_ignore_glob = [] if find_spec("pyopencl") or are_tools_required() else ["test_opencl*.py"]

UNITS = {"avx512": AVX512, "avx2": AVX2, "neon": NEON}


# Real NEON code runs in tests/export/, with guard pages only behind its inputs.
@pytest.fixture(params=["avx512", "avx2", pytest.param("neon", marks=pytest.mark.long), "reference"])
def backend(request, monkeypatch):
    """Each vector unit's lanes and tiles run on any host, since LLVM splits or widens vectors to fit it."""
    if request.param in UNITS:
        unit = UNITS[request.param]
        if unit == AVX2 and host_target().unit.lanes >= AVX2.lanes:
            monkeypatch.setenv("DUNNOCK_CPU", "haswell")
        target = host_target()
        if target.unit.name != unit.name:
            target = dataclasses.replace(target, unit=dataclasses.replace(unit, dot=Dot.PORTABLE))
        monkeypatch.setattr(cpu_backend, "host_target", lambda: target)
    (created,) = create_backends(["cpu" if request.param in UNITS else request.param], Options(threads=3))
    return FencedBackend(created)
