"""The short table of cases under Oclgrind, which finds races and stray accesses, and on rusticl, which has no FMA."""

import os
import subprocess
import sys

import pytest

from tests.needs import needs

pytestmark = pytest.mark.slow
SMALL_DEVICE = ["--max-wgsize", "64", "--local-mem-size", "4096", "--global-mem-size", str(1 << 27)]
PROGRAM = """
import sys
from dunnock.backends.opencl.device import choose_device
from dunnock.backends.opencl.kernels import tiles
from dunnock.plugin.self_test import try_device
assert not choose_device(sys.argv[1]).limits.is_cpu or sys.argv[1] == "llvmpipe"
if sys.argv[2:]:  # The cases are too small to be given local memory otherwise.
    tiles._LEAST_STAGED_RESULTS = tiles._LEAST_STAGED_COLUMNS = 0
    sys.modules[try_device.__module__].SHORT_TABLE = ["fixed-13x65", "conv-padded-fixed", "int8-conv-padded"]
sys.exit("\\n".join(str(each) for each in try_device(f"opencl:{sys.argv[1]}") if each.fault) or None)
"""


def run(*command, **settings):
    ran = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-4000:]


@pytest.mark.parametrize("tiles", [[], ["staged"]], ids=["direct", "staged"])
def test_oclgrind_finds_no_fault(tiles, tmp_path):
    needs("oclgrind")
    log = tmp_path / "log"
    run(
        "oclgrind",
        "--data-races",
        *SMALL_DEVICE,
        "--log",
        log,
        sys.executable,
        "-c",
        PROGRAM,
        "oclgrind",
        *tiles,
    )
    assert not log.read_text()[:4000]


def test_rusticl_agrees():
    run(sys.executable, "-c", PROGRAM, "llvmpipe", RUSTICL_ENABLE="llvmpipe", OCL_ICD_VENDORS="rusticl.icd")
