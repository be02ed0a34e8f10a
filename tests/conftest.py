"""The tests come in three tiers: quick ones, which run by default, `-m slow`, and `-m long`."""

import os
import zlib

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Ahead of the hook that deselects by marker."""
    for item in items:
        sampled = item.get_closest_marker("sampled")
        if sampled and zlib.crc32(item.name.encode()) % sampled.args[0]:
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def _private_kernel_cache(tmp_path_factory):
    """The workers of one run share it."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DUNNOCK_CACHE_DIR", str(folder / "kernels"))
        patch.setenv("POCL_CACHE_DIR", str(folder / "pocl"))
        patch.setenv("POCL_WORK_GROUP_SPECIALIZATION", "0")  # Or PoCL compiles each kernel twice.
        yield
