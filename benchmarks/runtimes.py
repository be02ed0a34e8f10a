"""Dunnock and its rivals, each opened in the model's own types for the lowest latency on a given number of threads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

Arrays: TypeAlias = Mapping[str, np.ndarray]
Runner: TypeAlias = Callable[[Arrays], Arrays]

_ERRORS_ONLY = 3


def open_dunnock(path: Path, threads: int, backend: str, precision: str = "float32") -> Runner:
    import dunnock

    return dunnock.load(path).compile(backends=backend.split(","), threads=threads, precision=precision).run


def open_onnxruntime(path: Path, threads: int, *, optimized: bool = True, exact: bool = False) -> Runner:
    """Without VNNI its 8-bit products saturate unless they are made `exact`, which needs its optimiser."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _ERRORS_ONLY
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs)))


def open_openvino(path: Path, threads: int, inputs: Arrays, precision: str = "f32") -> Runner:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    # OpenVINO picks its fastest kernels only for static shapes.
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    # Left to itself it drops to bfloat16 where the CPU has it.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}
    compiled = core.compile_model(model, "CPU", settings)
    request = compiled.create_infer_request()
    names = [output.any_name for output in compiled.outputs]
    return lambda inputs: dict(zip(names, request.infer(inputs, share_inputs=True).values()))


def litert_interpreter(path: Path, threads: int, *, optimized: bool = True) -> Any:
    """With LiteRT's default kernels, which are XNNPACK's, or else with its reference kernels."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.AUTO if optimized else OpResolverType.BUILTIN_REF
    return Interpreter(model_path=str(path), num_threads=threads, experimental_op_resolver_type=kernels)


def open_litert(path: Path, threads: int, *, optimized: bool = True) -> Runner:
    interpreter = litert_interpreter(path, threads, optimized=optimized)
    interpreter.allocate_tensors()
    sources = {details["name"]: details["index"] for details in interpreter.get_input_details()}
    results = {details["name"]: details["index"] for details in interpreter.get_output_details()}

    def run(inputs: Arrays) -> Arrays:
        for name, index in sources.items():
            interpreter.set_tensor(index, inputs[name])
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in results.items()}

    return run
