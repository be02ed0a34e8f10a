"""Whole models, saved by us and run by ONNX Runtime, against the runtime that the original file was made for."""

import warnings

import numpy as np
import pytest

import dunnock
from benchmarks.agreement import QUANTIZED_TOLERANCE, TOLERANCE, output_error
from benchmarks.models import DYNAMIC_BATCH, NAMES, STORED_MODELS, model_path, sample_inputs
from benchmarks.oracles import open_oracle
from benchmarks.runtimes import litert_interpreter
from tests.saving.files import checked_bytes, open_runner, operators, products_saturate

pytestmark = pytest.mark.slow

SAMPLES = 3
STORED_FILES = sorted(path.name for path in STORED_MODELS.glob("*") if path.suffix in (".onnx", ".tflite"))
NOT_LOADED = ("silero_vad.onnx",)


def samples_for(path, model):
    """The benchmarks' inputs where they have some for this file, and noise otherwise."""
    if known := [name for name in NAMES if name not in DYNAMIC_BATCH and model_path(name) == path]:
        return [sample_inputs(known[0], 1, seed) for seed in range(SAMPLES)]
    rng = np.random.default_rng(0)
    return [{info.name: _noise(info, rng) for info in model.inputs} for _ in range(SAMPLES)]


def _noise(info, rng):
    shape = [extent if isinstance(extent, int) else 1 for extent in info.shape]
    if info.dtype.kind == "f":
        return rng.random(shape).astype(info.dtype)
    return rng.integers(np.iinfo(info.dtype).min, np.iinfo(info.dtype).max, shape, info.dtype, endpoint=True)


def has_8_bit_tensors(path, model):
    if path.suffix == ".tflite":
        return any(
            np.dtype(tensor["dtype"]).itemsize == 1 for tensor in litert_interpreter(path, 1).get_tensor_details()
        )
    return any(array.dtype.itemsize == 1 for array in model.weights.values())


def mean_error(model, ours, theirs):
    def real(outputs):
        return {
            info.name: (outputs[info.name].astype(np.float64) - q.zero_point) * q.scale
            if (q := info.quantization)
            else outputs[info.name]
            for info in model.outputs
        }

    return float(np.mean([output_error(real(a), real(b)) for a, b in zip(ours, theirs)]))


@pytest.mark.parametrize(
    "name",
    [name for name in STORED_FILES if name not in NOT_LOADED]
    or [pytest.param(None, marks=pytest.mark.skip(reason="the stored models are absent"))],
)
def test_a_stored_model_agrees_once_saved(name, tmp_path):
    path = STORED_MODELS / name
    model = dunnock.load(path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*initial state")
        model.save(tmp_path / "saved.onnx")
    contents, reloaded = checked_bytes(model), dunnock.load(tmp_path / "saved.onnx")
    assert (reloaded.inputs, reloaded.outputs) == (model.inputs, model.outputs)
    for key, array in model.weights.items():
        np.testing.assert_array_equal(reloaded.weights[key], array, strict=True)
    samples, is_quantized = samples_for(path, model), has_8_bit_tensors(path, model)
    if is_quantized and path.suffix == ".onnx" and products_saturate():
        pytest.skip("ONNX Runtime's own result for the original file saturates on this CPU")
    # An oracle is opened for each sample, so that each starts from the initial state.
    default, plain = ([open_oracle(path, optimized=flag)(sample) for sample in samples] for flag in (True, False))
    limit = max(QUANTIZED_TOLERANCE, 2 * mean_error(model, default, plain)) if is_quantized else TOLERANCE
    for title, run in (
        ("onnxruntime", open_runner(contents)),
        ("reloaded", lambda sample: reloaded.compile(backends=["reference"]).run(sample)),
    ):
        results = list(map(run, samples))
        nearest = min(mean_error(model, results, default), mean_error(model, results, plain))
        assert nearest <= limit, title


@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_a_model_with_dynamic_sizes_agrees_once_saved(name):
    contents = checked_bytes(dunnock.load(model_path(name)))
    run, oracle = open_runner(contents), open_oracle(model_path(name))
    for batch in (1, 2):
        inputs = sample_inputs(name, batch)
        assert output_error(run(inputs), oracle(inputs)) <= TOLERANCE
    assert name != "resnet18" or operators(contents)["Transpose"] == 0
