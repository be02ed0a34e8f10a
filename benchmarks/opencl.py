"""The OpenCL back end without a GPU: its products against CLBlast's on one driver, and Oclgrind's exact counts."""

from __future__ import annotations

import argparse
import ctypes
import dataclasses
import re
import subprocess
import sys

import numpy as np
import pyopencl as cl

import dunnock
from benchmarks.published import inputs_of, path_of
from benchmarks.report import milliseconds, print_header, print_row, print_setting
from benchmarks.runtimes import Arrays, Runner
from benchmarks.turns import median_seconds
from dunnock.backends.opencl.device import choose_device

PRODUCTS = ((128, 384, 1536), (784, 1152, 128), (3136, 144, 24))
COUNTED = ("mlperf_vww_float", "vww_int8")
OCLGRIND = ("oclgrind", "--inst-counts", "--local-mem-size", str(1 << 20))
ROW_MAJOR, AS_IT_IS = 101, 111


def open_clblast(weights: np.ndarray, rows: int) -> Runner:
    """Like ours, it keeps the weights on the device, and copies the input there and the result back."""
    (depth, columns), context = weights.shape, choose_device("").context
    queue, sgemm = cl.CommandQueue(context), ctypes.CDLL("libclblast.so.1").CLBlastSgemm
    size, pointer = ctypes.c_size_t, ctypes.c_void_p
    matrix = [pointer, size, size]
    sgemm.argtypes = [
        *[ctypes.c_int] * 3,
        *[size] * 3,
        ctypes.c_float,
        *matrix * 2,
        ctypes.c_float,
        *matrix,
        pointer,
        pointer,
    ]
    a, b, c = (cl.Buffer(context, cl.mem_flags.READ_WRITE, 4 * n) for n in (rows * depth, weights.size, rows * columns))
    cl.enqueue_copy(queue, b, weights)
    cl.enqueue_copy(queue, c, np.zeros(rows * columns, np.float32))

    def run(inputs: Arrays) -> Arrays:
        cl.enqueue_copy(queue, a, inputs["x"])
        operands = a.int_ptr, 0, depth, b.int_ptr, 0, columns, 0, c.int_ptr, 0, columns
        handle = ctypes.byref(pointer(queue.int_ptr))
        if status := sgemm(ROW_MAJOR, AS_IT_IS, AS_IT_IS, rows, columns, depth, 1, *operands, handle, None):
            raise RuntimeError(f"CLBlast failed with {status}")
        cl.enqueue_copy(queue, result := np.empty((rows, columns), np.float32), c)
        return {"y": result}

    return run


def race(seconds: float) -> None:
    print_header("Rows x depth x columns", "Dunnock ms", "CLBlast ms", "Ratio")
    for rows, depth, columns in PRODUCTS:
        x, weights = (np.random.default_rng(0).random(shape, np.float32) for shape in ((rows, depth), (depth, columns)))
        g = dunnock.GraphBuilder()
        model = g.build({"y": g.matmul(g.input("x", np.float32, x.shape), weights)})
        runners = {"ours": model.compile(backends=["opencl"]).run, "theirs": open_clblast(weights, rows)}
        for run in runners.values():
            np.testing.assert_allclose(run({"x": x})["y"], x @ weights, rtol=1e-4)
        ours, theirs = median_seconds(runners, {"x": x}, seconds).values()
        print_row(f"{rows} x {depth} x {columns}", milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.2f}x")


def run_once(name: str, has_local_memory: bool) -> None:
    device = choose_device("oclgrind")
    device.limits = dataclasses.replace(device.limits, has_local_memory=has_local_memory)
    dunnock.load(path_of(name)).compile(backends=["opencl:oclgrind"]).run(inputs_of(name))


def count() -> None:
    print_header("Model", "Local memory", "Global loads", "Instructions")
    for name in (name for name in COUNTED if path_of(name) is not None):
        for has_local_memory in (False, True):
            program = f"from benchmarks.opencl import run_once; run_once({name!r}, {has_local_memory})"
            report = subprocess.check_output([*OCLGRIND, sys.executable, "-c", program], text=True)
            rows = [(int(n.replace(",", "")), kind) for n, kind in re.findall(r"(?m)^ *([\d,]+) - (.*)$", report)]
            loads = sum(n for n, kind in rows if re.match(r"load global|call \S*vload\S*AS1", kind))
            print_row(name, "yes" if has_local_memory else "no", f"{loads:,}", f"{sum(n for n, _ in rows):,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", action="store_true", help="count under Oclgrind, in place of the race")
    parser.add_argument("--seconds", type=float, default=4, help="time to spend on each product")
    options = parser.parse_args()
    print_setting("Oclgrind's counts for one run." if options.counts else f"On {choose_device('').name}, untuned.")
    count() if options.counts else race(options.seconds)


if __name__ == "__main__":
    main()
