"""Real models on the CPU back end alone, against ONNX Runtime and LiteRT."""

import functools
import json
import platform
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from typer.testing import CliRunner

import dunnock
from benchmarks.agreement import TOLERANCE, output_error
from benchmarks.digits import percent_correct, read_digits
from benchmarks.models import (
    DYNAMIC_BATCH,
    FLOAT_NAMES,
    QUANTIZED_NAMES,
    STORED_MODELS,
    model_path,
    sample_inputs,
    why_unavailable,
)
from benchmarks.oracles import judge, open_oracle
from benchmarks.recordings import RECORDINGS
from benchmarks.runtimes import Arrays, open_dunnock
from dunnock.cli.app import app
from dunnock.runtime.diagnostics import largest_live_bytes

pytestmark = pytest.mark.slow

ARENA_ALLOWANCE = 1.15
ONLY_ON_X86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs an x86 CPU")


@pytest.fixture(scope="module", params=FLOAT_NAMES)
def name(request: pytest.FixtureRequest) -> str:
    if reason := why_unavailable(request.param):
        pytest.skip(reason)
    return request.param


@pytest.fixture(scope="module")
def model(name: str) -> dunnock.Model:
    return dunnock.load(model_path(name))


def batches_of(name: str) -> tuple[int, ...]:
    return (1, 3) if name in DYNAMIC_BATCH else (1,)


@functools.cache
def cases(name: str) -> list[tuple[Arrays, Arrays]]:
    """Inputs, and the oracle's outputs. Batch 1 comes again last, to meet whatever the earlier runs left behind."""
    oracle = open_oracle(model_path(name))
    samples = [sample_inputs(name, batch, seed) for seed, batch in enumerate((*batches_of(name), 1))]
    return [(inputs, oracle(inputs)) for inputs in samples]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("cpu", [pytest.param(None, id="host"), pytest.param("haswell", marks=ONLY_ON_X86)])
def test_outputs_agree_with_the_oracle(
    name: str, model: dunnock.Model, cpu: str | None, threads: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    if cpu is not None:
        monkeypatch.setenv("DUNNOCK_CPU", cpu)
    session = model.compile(backends=["cpu"], threads=threads)
    for inputs, expected in cases(name):
        outputs = session.run(inputs)
        assert list(outputs) == list(expected)
        assert output_error(outputs, expected) <= TOLERANCE, [array.shape for array in inputs.values()]


def test_arena_is_close_to_the_largest_live_set(name: str, model: dunnock.Model) -> None:
    for batch in batches_of(name):
        shapes = {key: array.shape for key, array in sample_inputs(name, batch).items()}
        session = model.compile(backends=["cpu"], threads=2, shapes=shapes)
        assert 0 < session.memory.activations <= ARENA_ALLOWANCE * largest_live_bytes(session), f"batch {batch}"


def test_outputs_depend_on_the_input_far_more_than_the_tolerance(name: str) -> None:
    """Otherwise agreement would show nothing."""
    (_, first), *_, (_, last) = cases(name)
    assert output_error(first, last) > 50 * TOLERANCE


@pytest.mark.parametrize(
    "wrong",
    [np.float32([1, np.nan]), np.float32([1, 1.001]), np.float32([1]), np.float64([1, 1])],
    ids=["nan", "value", "shape", "type"],
)
def test_the_error_measure_notices_one_wrong_output(wrong: np.ndarray) -> None:
    right = np.float32([1, 1])
    assert output_error({"a": right, "b": wrong}, {"a": right, "b": right}) > TOLERANCE


def skip_without(*names: str) -> None:
    for name in names:
        if reason := why_unavailable(name):
            pytest.skip(reason)


@pytest.mark.parametrize("quantized", QUANTIZED_NAMES)
def test_quantised_models_agree_with_their_own_runtime(quantized: str) -> None:
    skip_without(quantized)
    agreement = judge(quantized, open_dunnock(model_path(quantized), 2, "cpu"))
    assert agreement.holds, agreement


@ONLY_ON_X86
def test_quantised_bytes_are_the_same_everywhere(monkeypatch: pytest.MonkeyPatch) -> None:
    skip_without("mobilenetv2_int8")
    model, inputs = dunnock.load(model_path("mobilenetv2_int8")), sample_inputs("mobilenetv2_int8")

    def output(backend: str, threads: int) -> bytes:
        (array,) = model.compile(backends=[backend], threads=threads).run(inputs).values()
        return array.tobytes()

    expected = output("reference", 1)
    assert len(set(expected)) > 1
    assert output("cpu", 1) == output("cpu", 2) == expected
    monkeypatch.setenv("DUNNOCK_CPU", "haswell")
    assert output("cpu", 2) == expected


def test_a_wrong_quantised_answer_is_noticed() -> None:
    skip_without("ad_int8")
    oracle = open_oracle(model_path("ad_int8"))
    assert not judge("ad_int8", lambda inputs: {name: y - 8 for name, y in oracle(inputs).items()}).holds


def test_quantised_mnist_keeps_its_accuracy() -> None:
    skip_without("mnist")
    digits, labels = read_digits()
    exact = dunnock.load(model_path("mnist"))
    small = dunnock.quantize(exact, digits[:200], measure_speed=False)
    assert {array.dtype.kind for array in small.weights.values()} == {"i"}
    before, after = (percent_correct(each.compile(threads=1).run, digits, labels) for each in (exact, small))
    assert before > 98
    assert after >= before - 0.3


def test_the_command_names_the_cat_and_boxes_it(tmp_path: Path) -> None:
    skip_without("mobilenetv2_uint8")

    def report(model: Path, labels: str, *options: object) -> dict[str, Any]:
        words = ["run", model, RECORDINGS / "chelsea.png", "--labels", RECORDINGS / labels, "--json", *options]
        return json.loads(CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout)

    assert report(model_path("mobilenetv2_uint8"), "imagenet_labels.txt")["classes"][0]["label"] == "Egyptian cat"
    detector, drawn = STORED_MODELS / "ssd_mobilenet_v1_uint8.tflite", tmp_path / "cat.png"
    (found,) = report(detector, "coco_labels.txt", "--draw", drawn)["detections"]
    assert (found["label"], drawn.is_file()) == ("cat", True)
    assert found["box"]["right"] - found["box"]["left"] > 0.7
