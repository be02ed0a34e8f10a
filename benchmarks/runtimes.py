"""Dunnock and its rivals, each opened in float32 for the lowest latency on a given number of threads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np

Arrays: TypeAlias = Mapping[str, np.ndarray]
Runner: TypeAlias = Callable[[Arrays], Arrays]

_ERRORS_ONLY = 3


def open_dunnock(path: Path, threads: int, backend: str) -> Runner:
    import dunnock

    return dunnock.load(path).compile(backends=[backend], threads=threads).run


def open_onnxruntime(path: Path, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _ERRORS_ONLY
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs)))


def open_openvino(path: Path, threads: int, inputs: Arrays) -> Runner:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    # OpenVINO picks its fastest kernels only for static shapes.
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    # Left to itself it drops to bfloat16 where the CPU has it.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    compiled = core.compile_model(model, "CPU", settings)
    request = compiled.create_infer_request()
    names = [output.any_name for output in compiled.outputs]
    return lambda inputs: dict(zip(names, request.infer(inputs, share_inputs=True).values()))
