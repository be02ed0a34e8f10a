"""Judges a model's outputs against the runtime that its file was made for."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.agreement import QUANTIZED_TOLERANCE, TOLERANCE, output_error
from benchmarks.models import QUANTIZED_NAMES, model_path, sample_inputs
from benchmarks.runtimes import Arrays, Runner, litert_interpreter, open_litert, open_onnxruntime

FLOAT_INPUTS, QUANTIZED_INPUTS = 3, 20
CHAOTIC_ALLOWANCE = 1.2


class Agreement(NamedTuple):
    error: float
    limit: float

    @property
    def holds(self) -> bool:
        return self.error <= self.limit


def open_oracle(path: Path, *, optimized: bool = True) -> Runner:
    if path.suffix == ".tflite":
        return open_litert(path, threads=1, optimized=optimized)
    return open_onnxruntime(path, threads=1, optimized=optimized, exact=True)


def judge(name: str, run: Runner, batch: int = 1) -> Agreement:
    """Errors are means over several inputs, and quantised outputs are compared as the real numbers that they store."""
    path = model_path(name)
    count = QUANTIZED_INPUTS if name in QUANTIZED_NAMES else FLOAT_INPUTS
    samples = [sample_inputs(name, batch, seed) for seed in range(count)]
    quantizations = _output_quantizations(path)

    def results(runner: Runner) -> list[Arrays]:
        return [_dequantized(runner(sample), quantizations) for sample in samples]

    ours, default = results(run), results(open_oracle(path))
    if name not in QUANTIZED_NAMES:
        return Agreement(_distance(ours, default), TOLERANCE)
    if name == "minilm_int8":
        # A last-bit change moves this model by several percent, so each runtime is set against the float model.
        exact = results(open_oracle(model_path("minilm")))
        return Agreement(_distance(ours, exact), CHAOTIC_ALLOWANCE * _distance(default, exact))
    if path.suffix == ".onnx":
        # Its plain kernels may saturate, and their distance from the others would then excuse any error.
        return Agreement(_distance(ours, default), QUANTIZED_TOLERANCE)
    # The oracle's two sets of kernels round differently, and neither is more right than the other.
    plain = results(open_oracle(path, optimized=False))
    nearest = min(_distance(ours, default), _distance(ours, plain))
    return Agreement(nearest, max(QUANTIZED_TOLERANCE, 2 * _distance(default, plain)))


def _distance(ours: Sequence[Arrays], theirs: Sequence[Arrays]) -> float:
    return statistics.fmean(map(output_error, ours, theirs))


def _output_quantizations(path: Path) -> dict[str, tuple[float, int]]:
    outputs = litert_interpreter(path, threads=1).get_output_details() if path.suffix == ".tflite" else []
    return {details["name"]: details["quantization"] for details in outputs if details["quantization"][0]}


def _dequantized(outputs: Arrays, quantizations: dict[str, tuple[float, int]]) -> Arrays:
    real = {name: (outputs[name].astype(np.float64) - zero) * scale for name, (scale, zero) in quantizations.items()}
    return {**outputs, **real}
