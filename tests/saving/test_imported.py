"""ONNX files with dynamic sizes, loaded and saved again, against the originals in ONNX Runtime."""

import numpy as np
import pytest

import dunnock
from tests.onnx_import.models import SIZES, fed, floats, from_text, ints, load, one_node, run_oracle, sample_inputs
from tests.onnx_import.test_operators import CASES
from tests.onnx_import.test_quantized import EXACT, full_range_inputs
from tests.onnx_import.test_shape_chains import CHAINS
from tests.saving.files import checked_bytes, open_runner

IMAGE = fed(1, 2, "h", "w")
FLOAT_RANGE = """(float[n, h] x) => (float y) <float zero = {0}, float step = {0.75}> {
    size = Size(x)  limit = Cast <to = 1> (size)  y = Range(zero, limit, step)
}"""
MODELS = {
    **CASES,
    **{name: from_text(text) for name, text in CHAINS.items()},
    "resize-by-a-fraction": one_node("Resize", IMAGE, None, floats(1, 1, 1.7, 0.7), mode="nearest"),
    "resize-to-sizes": one_node("Resize", IMAGE, None, None, ints(1, 2, 15, 3), mode="linear"),
    "range-of-floats": from_text(FLOAT_RANGE),
}


def runners_of_saved(model):
    contents = checked_bytes(model)
    return open_runner(contents), dunnock.load(contents).compile(backends=["reference"]).run


@pytest.mark.parametrize("name", MODELS)
def test_saved_file_agrees_with_the_original(name):
    model = load(MODELS[name])
    runners = runners_of_saved(model)
    for sizes in SIZES:
        inputs = sample_inputs(model, sizes)
        for run in runners:
            for actual, expected in zip(run(inputs).values(), run_oracle(MODELS[name], inputs), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", EXACT)
def test_saved_conversions_and_integer_products_are_exact(name):
    model = load(EXACT[name])
    inputs = full_range_inputs(model, SIZES[1])
    for run in runners_of_saved(model):
        for actual, expected in zip(run(inputs).values(), run_oracle(EXACT[name], inputs), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
