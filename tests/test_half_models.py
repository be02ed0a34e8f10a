"""Real models after ONNX Runtime's conversion to float16, on the CPU back end alone."""

import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

from benchmarks.agreement import output_error
from benchmarks.models import model_path, sample_inputs, why_unavailable
from tests.onnx_import.models import load, run_oracle

pytestmark = pytest.mark.slow

TWO_STEPS_OF_FLOAT16 = 2**-9
"""The two runtimes round at different nodes."""


@pytest.mark.filterwarnings("ignore:the float32 number")
@pytest.mark.parametrize("name", ["minilm", "resnet18"])
def test_float16_models_agree_with_the_oracle(name):
    if reason := why_unavailable(name):
        pytest.skip(reason)
    model, inputs = convert_float_to_float16(onnx.load(model_path(name)), keep_io_types=True), sample_inputs(name, 1)
    outputs = load(model).compile(backends=["cpu"]).run(inputs)
    assert output_error(outputs, dict(zip(outputs, run_oracle(model, inputs), strict=True))) <= TWO_STEPS_OF_FLOAT16
