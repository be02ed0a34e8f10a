"""A session's planned bytes, and the rise in resident memory that it causes."""

from __future__ import annotations

import ctypes
import gc
import json
import os
import sys
import tempfile

import numpy as np
import psutil
from onnx import parser

import dunnock
from dunnock.runtime.diagnostics import largest_live_bytes

RUNS = 3
TINY_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
tiny (float[2, 2] x) => (float[2, 2] y) {
    product = MatMul(x, x)
    y = Relu(product)
}
"""


def load_libraries(backend: str, threads: int) -> None:
    """Pays for onnx and LLVM, which a process does once however many models it opens."""
    cache = os.environ["DUNNOCK_CACHE_DIR"]
    # With its own empty cache the tiny model starts the code generator in the warm measurement too.
    with tempfile.TemporaryDirectory() as os.environ["DUNNOCK_CACHE_DIR"]:
        model = dunnock.load(parser.parse_model(TINY_MODEL).SerializeToString())
        model.compile(backends=[backend], threads=threads).run({"x": np.ones((2, 2), np.float32)})
    os.environ["DUNNOCK_CACHE_DIR"] = cache


def resident_bytes() -> int:
    gc.collect()
    # glibc keeps freed pages until asked for them.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return psutil.Process().memory_info().rss


def main(model_file: str, inputs_file: str, backend: str, threads: str) -> None:
    inputs = dict(np.load(inputs_file))
    shapes = {name: array.shape for name, array in inputs.items()}
    load_libraries(backend, int(threads))

    before = resident_bytes()
    session = dunnock.load(model_file).compile(backends=[backend], threads=int(threads), shapes=shapes)
    planned = {part: getattr(session.memory, part) for part in ("weights", "activations", "scratch", "total")}
    for _ in range(RUNS):
        session.run(inputs)
    rise = resident_bytes() - before
    print(json.dumps({**planned, "rise": rise, "largest_live": largest_live_bytes(session)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
