"""Whole models, saved as TFLite and run by LiteRT, against the runtime that the original file was made for."""

import numpy as np
import pytest

import dunnock
from benchmarks.agreement import QUANTIZED_TOLERANCE, TOLERANCE, output_error
from benchmarks.models import STORED_MODELS, model_path, sample_inputs
from benchmarks.oracles import judge, open_oracle
from benchmarks.published import REAL_INPUTS, stored
from tests.tflite_import.peers import DEFAULT, REFERENCE, distance, litert_results
from tests.tflite_import.test_published_models import compared
from tests.tflite_saving.files import as_tflite, operators, without_source

pytestmark = pytest.mark.slow
NEEDS_FILES = pytest.mark.skipif(not STORED_MODELS.is_dir(), reason="the stored models are absent")


@NEEDS_FILES
@pytest.mark.parametrize("name", REAL_INPUTS)
def test_a_tflite_file(name):
    contents = (STORED_MODELS / f"{name}.tflite").read_bytes()
    model = dunnock.load(contents)
    runs = [{info.name: stored(info, x) for info, x in zip(model.inputs, REAL_INPUTS[name](seed))} for seed in range(3)]

    def results(file, kernels=DEFAULT):
        return [compared(name, model, outputs) for outputs in litert_results(file, runs, kernels)]

    saved, expected = as_tflite(model), results(contents)
    assert operators(saved) == operators(contents)
    np.testing.assert_equal(results(saved), expected)
    assert (dunnock.load(saved).inputs, dunnock.load(saved).outputs) == (model.inputs, model.outputs)
    limit = TOLERANCE
    if any(array.itemsize == 1 for array in model.weights.values()):
        limit = max(QUANTIZED_TOLERANCE, 2 * distance(results(contents, REFERENCE), expected))
    assert distance(results(as_tflite(without_source(model))), expected) <= limit


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "minilm",
        *(pytest.param(each, marks=NEEDS_FILES) for each in ("mnist", "ultraface", "shufflenet_int8")),
    ],
)
def test_an_onnx_file(name, tmp_path):
    dunnock.load(model_path(name)).save(tmp_path / "m.tflite")
    contents = (tmp_path / "m.tflite").read_bytes()
    agreement = judge(name, lambda inputs: litert_results(contents, [inputs], DEFAULT)[0])
    assert agreement.holds, agreement
    if name == "minilm":
        inputs = {key: x[:, :9] for key, x in sample_inputs(name, 2).items()}
        assert (
            output_error(litert_results(contents, [inputs], DEFAULT)[0], open_oracle(model_path(name))(inputs))
            <= TOLERANCE
        )


@NEEDS_FILES
def test_a_graph_that_depends_on_its_inputs_is_saved_once_specialised(tmp_path):
    model = dunnock.load(STORED_MODELS / "silero_vad.onnx")
    with pytest.raises(dunnock.DunnockError, match="depends on its inputs"):
        model.save(tmp_path / "m.tflite")
    fixed = model.specialize(shapes={"input": (1, 576), "state": (2, 1, 128)}, values={"sr": 16000})
    runs = [{"input": row} for row in np.random.default_rng(0).uniform(-1, 1, (4, 1, 576)).astype(np.float32)]
    oracle, state = open_oracle(STORED_MODELS / "silero_vad.onnx"), np.zeros((2, 1, 128), np.float32)
    for inputs, found in zip(runs, litert_results(as_tflite(fixed.with_state({"state": "stateN"})), runs, DEFAULT)):
        expected = oracle(inputs | {"state": state, "sr": np.array(16000)})
        state = expected.pop("stateN")
        assert output_error(found, expected) <= TOLERANCE
