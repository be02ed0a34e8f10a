"""Running a file in LiteRT, and the rule by which our results must agree with it."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import dunnock
from benchmarks.agreement import TOLERANCE, output_error

Arrays = dict[str, np.ndarray]
REFERENCE, DEFAULT = OpResolverType.BUILTIN_REF, OpResolverType.AUTO
BACKENDS = (["reference"], ["cpu", "reference"])


def _output(interpreter: Interpreter, details: dict) -> np.ndarray:
    """LiteRT's Python interface refuses to read an empty tensor."""
    if 0 in details["shape"]:
        return np.zeros(details["shape"], details["dtype"])
    return interpreter.get_tensor(details["index"])


def litert_results(content: bytes, runs: Sequence[Arrays], kernels: OpResolverType = REFERENCE) -> list[Arrays]:
    """One interpreter makes all the runs, and so keeps its state between them."""
    interpreter, results = Interpreter(model_content=content, experimental_op_resolver_type=kernels), []
    for inputs in runs:
        for details in interpreter.get_input_details():
            if tuple(details["shape"]) != inputs[details["name"]].shape:
                interpreter.resize_tensor_input(details["index"], inputs[details["name"]].shape)
        interpreter.allocate_tensors()
        for details in interpreter.get_input_details():
            interpreter.set_tensor(details["index"], inputs[details["name"]])
        interpreter.invoke()
        results.append({end["name"]: _output(interpreter, end) for end in interpreter.get_output_details()})
    return results


def our_results(content: bytes, runs: Sequence[Arrays], backends: Sequence[str]) -> list[Arrays]:
    session = dunnock.load(content).compile(backends=backends, threads=1)
    return [session.run(inputs) for inputs in runs]


def distance(ours: Sequence[Arrays], peers: Sequence[Arrays]) -> float:
    return statistics.fmean(map(output_error, ours, peers))


def check_float_agreement(content: bytes, runs: Sequence[Arrays]) -> None:
    expected = litert_results(content, runs)
    for backends in BACKENDS:
        assert max(map(output_error, our_results(content, runs, backends), expected)) <= TOLERANCE, backends
