import platform

import numpy as np
import pytest

from dunnock.backends.cpu.codegen.memory import Pointer
from dunnock.backends.protocol import Options
from dunnock.backends.registry import create_backends
from dunnock.ir.dims import Sizes
from dunnock.plugin.cases import CASES, QUANTIZED_CASES
from dunnock.plugin.cases.gradients import BACKWARD_CASES
from dunnock.plugin.cases.harness import case, check, given
from tests.backends.fences import FencedBackend


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(4)
def test_agrees_with_the_reference(name, backend):
    check(name, CASES[name], [backend])


@pytest.mark.parametrize("name", QUANTIZED_CASES)
@pytest.mark.sampled(4)
def test_gives_the_bytes_of_the_reference(name, backend):
    check(name, QUANTIZED_CASES[name], [backend])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs x86-64")
@pytest.mark.parametrize("name", [name for name in QUANTIZED_CASES if "extreme" in name or "dynamic" in name])
def test_the_16_bit_products_of_older_cpus_are_exact(name, monkeypatch):
    monkeypatch.setenv("DUNNOCK_CPU", "x86-64")
    check(name, QUANTIZED_CASES[name], create_backends(["cpu"], Options(threads=1)))


@pytest.mark.parametrize("name", BACKWARD_CASES)
@pytest.mark.sampled(4)
def test_gives_the_gradients_of_the_reference(name, backend):
    check(name, BACKWARD_CASES[name], [backend])


def test_the_guard_bytes_catch_a_store_past_the_end(monkeypatch, tmp_path):
    """A kernel that stores whole vectors gives right answers here, so only the fence can tell."""
    monkeypatch.setenv("DUNNOCK_CACHE_DIR", str(tmp_path))
    whole_store = Pointer.store
    monkeypatch.setattr(Pointer, "store", lambda self, value, count=None, stride=1: whole_store(self, value))
    (cpu,) = create_backends(["cpu"], Options(threads=1))
    graph = case(lambda x: -x, given(3)).graph(None)
    program = FencedBackend(cpu).compile(graph)
    program.finish()
    with pytest.raises(AssertionError, match="wrote outside"):
        program.run_fenced(Sizes({}), [np.ones(3, np.float32)], [np.empty(3, np.float32)], flush_front=True)
