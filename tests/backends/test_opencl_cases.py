"""The table of cases on the OpenCL device. Without one these fail: install Debian's pocl-opencl-icd."""

import pytest

from dunnock.backends.opencl.kernels import tiles
from dunnock.backends.protocol import Options
from dunnock.backends.registry import create_backends
from dunnock.plugin.cases import ALL_CASES
from dunnock.plugin.cases.harness import check

pytestmark = pytest.mark.slow

FOR_EACH_TILE = [
    "both-transposed",
    "bytes-all-dynamic",
    "batches-broadcast",
    "fixed-49x24",
    "bytes-packed-48-columns",
    "conv-strided-and-dilated-dynamic",
    "conv-grouped-given",
    pytest.param("gradient-of-conv-of-17-by-64-stride-2", marks=pytest.mark.long),
]


@pytest.fixture(autouse=True)
def _quick_builds(request, monkeypatch):
    """PoCL's optimiser takes a third of these tests' time. The real models, and the long tests, keep it."""
    if not request.node.get_closest_marker("long"):
        monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")


@pytest.mark.parametrize("name", ALL_CASES)
def test_agrees_with_the_reference(name):
    backends = ["opencl", "cpu"] if name in ("nms-soft", "nms-transposed-with-settings-as-inputs") else ["opencl"]
    check(name, ALL_CASES[name], create_backends(backends, Options(threads=1)))


@pytest.mark.parametrize("tile", tiles.STAGED + tiles.DIRECT + tiles.TALL + tiles.WIDE, ids=str)
@pytest.mark.parametrize("name", FOR_EACH_TILE)
def test_every_tile_that_the_tuner_may_choose_agrees(name, tile, monkeypatch):
    monkeypatch.setattr(tiles, "_ranked", lambda *_: [tile])
    check(name, ALL_CASES[name], create_backends(["opencl"], Options(threads=1)))
