import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that CI has no time for")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("it needs --long")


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
