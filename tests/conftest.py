import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DUNNOCK_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.mktemp("pocl")))
        patch.setenv("POCL_WORK_GROUP_SPECIALIZATION", "0")  # Or PoCL compiles each kernel twice.
        yield
