"""Published TFLite files on the CPU back end, against LiteRT. `pytest -rP` prints the errors."""

import numpy as np
import pytest

import dunnock
from benchmarks.agreement import QUANTIZED_TOLERANCE, TOLERANCE
from benchmarks.digits import DIGITS
from benchmarks.models import STORED_MODELS
from benchmarks.published import DETECTOR, REAL_INPUTS, stored
from tests.tflite_import.peers import DEFAULT, REFERENCE, Arrays, distance, litert_results

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (STORED_MODELS.is_dir() and DIGITS.is_dir()), reason="the published models and their inputs are absent"
    ),
]

RUNS = 6


def real(info: dunnock.TensorInfo, x: np.ndarray) -> np.ndarray:
    return (
        x if info.quantization is None else (x.astype(float) - info.quantization.zero_point) * info.quantization.scale
    )


def compared(name: str, model: dunnock.Model, outputs: Arrays) -> Arrays:
    """Weak detections change places at the least difference, so a detector's are not compared row by row."""
    if name == DETECTOR:
        boxes, _, scores, _ = outputs.values()
        return {"scores": np.sort(scores), "strongest box": boxes[0, scores.argmax()]}
    return {info.name: real(info, outputs[info.name]) for info in model.outputs}


def test_every_file_is_listed():
    assert {path.stem for path in STORED_MODELS.glob("*.tflite")} == REAL_INPUTS.keys()


@pytest.mark.parametrize("name", REAL_INPUTS)
def test_agrees_with_litert(name):
    content = (STORED_MODELS / f"{name}.tflite").read_bytes()
    model = dunnock.load(content)
    session = model.compile(backends=["cpu"], threads=2)
    is_quantized = any(array.itemsize == 1 for array in model.weights.values())
    seeds = range(RUNS if is_quantized else 2)
    runs = [{info.name: stored(info, x) for info, x in zip(model.inputs, REAL_INPUTS[name](seed))} for seed in seeds]
    ours, reference, default = (
        [compared(name, model, outputs) for outputs in results]
        for results in (map(session.run, runs), *(litert_results(content, runs, k) for k in (REFERENCE, DEFAULT)))
    )
    errors, between = (distance(ours, reference), distance(ours, default)), distance(default, reference)
    print(
        f"{name}: {errors[0]:.2g} from the reference kernels, {errors[1]:.2g} from the default, {between:.2g} between"
    )
    if is_quantized:
        assert min(errors) <= max(QUANTIZED_TOLERANCE, 2 * between) < np.inf
    else:
        assert max(errors) <= TOLERANCE


@pytest.mark.parametrize("name", ["mlperf_kws_int8", "mnist_lstm_int8", "dtln_1_hybrid"])
def test_a_truncated_file_is_refused(name):
    content = (STORED_MODELS / f"{name}.tflite").read_bytes().rstrip(b"\0")
    for length in [*np.linspace(8, len(content) - 1, 40, dtype=int), *range(len(content) - 40, len(content))]:
        with pytest.raises(dunnock.DunnockError, match="truncated"):
            dunnock.load(content[:length])
