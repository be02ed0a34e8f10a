"""Linking in a process whose free pages lie gigabytes apart, and gigabytes from the C library."""

import subprocess
import sys

_CHILD = """
import mmap, os
import numpy as np
import dunnock

g = dunnock.GraphBuilder()
x = g.input("x", np.float32, (40,))
model = g.build({"y": g.sin(g.exp(x))})  # The sine calls the C library, and the exponential reads constants.
feed = {"x": np.linspace(-2, 2, 40, dtype=np.float32)}

def check(session):
    np.testing.assert_allclose(session.run(feed)["y"], np.sin(np.exp(feed["x"])), atol=1e-5)

def address(mapping):
    return np.frombuffer(mapping, np.uint8).ctypes.data

check(model.compile(threads=1))
data = mmap.mmap(-1, 3 << 30, prot=mmap.PROT_READ)
pages = [mmap.mmap(-1, mmap.PAGESIZE)]
while address(pages[-1]) > address(data):
    pages.append(mmap.mmap(-1, mmap.PAGESIZE))
far = model.compile(threads=1)
for spare in range(5):
    if not os.fork():
        del pages[-1 - spare :]
        check(far)
        check(model.compile(threads=2))
        os._exit(0)
    assert os.wait()[1] == 0, f"with {spare} pages free above the mapping"
"""


def test_compiling_beside_a_mapping_of_over_2_gib():
    done = subprocess.run([sys.executable, "-c", _CHILD], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
