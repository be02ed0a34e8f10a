"""Published TFLite files on the CPU back end, against LiteRT. `pytest -rP` prints the errors."""

import numpy as np
import pytest

import dunnock
from benchmarks.agreement import QUANTIZED_TOLERANCE, TOLERANCE
from benchmarks.digits import DIGITS, read_digits
from benchmarks.models import STORED_MODELS
from benchmarks.recordings import keyword_features, machine_features, photo
from tests.tflite_import.peers import DEFAULT, REFERENCE, Arrays, distance, litert_results

pytestmark = pytest.mark.skipif(
    not (STORED_MODELS.is_dir() and DIGITS.is_dir()), reason="the published models and their inputs are absent"
)

RUNS = 6
DETECTOR = "ssd_mobilenet_v1_uint8"


def noisy_frame(seed: int) -> list[np.ndarray]:
    """A spectrum's magnitudes, and the state that earlier frames might have left."""
    random = np.random.default_rng(seed)
    sound = np.convolve(random.normal(0, 0.02, 512), np.ones(6), "same")
    return [np.abs(np.fft.rfft(sound)).reshape(1, 1, -1), random.uniform(-0.3, 0.3, (1, 2, 128, 2))]


def digit(seed: int) -> np.ndarray:
    return read_digits()[0][seed]["Input3"][0]


REAL_INPUTS = {
    "blazeface_short_fp16": lambda seed: [photo(seed, 128) / 127.5 - 1],
    "deeplabv3_float": lambda seed: [photo(seed, 257) / 127.5 - 1],
    "dtln_1_hybrid": noisy_frame,
    **{f"mlperf_ad_{form}": lambda seed: [machine_features(seed)] for form in ("float", "int8")},
    **{f"mlperf_ic_{form}": lambda seed: [photo(seed, 32) / 1] for form in ("float", "int8")},
    **{f"mlperf_kws_{form}": lambda seed: [keyword_features(seed)] for form in ("float", "int8")},
    **{f"mlperf_vww_{form}": lambda seed: [photo(seed, 96) / 255] for form in ("float", "int8")},
    **{f"mnist_lstm_{form}": lambda seed: [digit(seed)] for form in ("float", "int8")},
    **{f"mobilenet_v2_224_{form}": lambda seed: [photo(seed, 224)] for form in ("int8", "uint8")},
    DETECTOR: lambda seed: [photo(seed, 300)],
}


def stored(info: dunnock.TensorInfo, x: np.ndarray) -> np.ndarray:
    if info.quantization is not None and x.dtype != info.dtype:
        limits = np.iinfo(info.dtype)
        x = (np.rint(x / info.quantization.scale) + info.quantization.zero_point).clip(limits.min, limits.max)
    return x.astype(info.dtype)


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
    session = model.compile(backends=["cpu", "reference"] if name == DETECTOR else ["cpu"], threads=2)
    assert len(session.fallbacks) == (name == DETECTOR)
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
