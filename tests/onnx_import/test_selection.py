"""Operators whose sizes depend on values, and long transforms, against ONNX Runtime and NumPy."""

import numpy as np
import pytest

import dunnock
from tests.onnx_import.models import assert_matches_oracle, fed, floats, ints, load, one_node, weights
from tests.onnx_import.test_operators import IMAGE, REGIONS
from tests.saving.files import open_runner

SMALL_NUMBERS = fed("n", "h", 2, dtype="int64")
LIMITS = ints(4), floats(0.1), floats(-0.5)
CASES = {
    "non-zero": one_node("NonZero", SMALL_NUMBERS, opset=9),
    "compress": one_node("Compress", fed("n", "h", "w"), fed("h", dtype="bool"), axis=-2),
    "compress-flat": one_node("Compress", fed("n", "h"), fed("h", dtype="bool"), opset=9),
    "unique": one_node("Unique", SMALL_NUMBERS, sorted=0, outputs=4),
    "unique-rows": one_node("Unique", fed("h", 2, dtype="int64"), axis=0, outputs=4),
    "max-roi-pool": one_node("MaxRoiPool", IMAGE, np.pad(REGIONS, [(0, 0), (1, 0)]), pooled_shape=[2, 3]),
    "suppression": one_node("NonMaxSuppression", fed("n", "h", 4), fed("n", 3, "h"), *LIMITS),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name):
    assert_matches_oracle(CASES[name], ["cpu"])


def test_nothing_selected_and_nothing_to_select_from():
    session = load(one_node("NonZero", fed("n", 3))).compile(backends=["cpu"])
    for x in (np.zeros((2, 3), np.float32), np.zeros((0, 3), np.float32), np.float32([[0, np.nan, -0.0]])):
        np.testing.assert_array_equal(session.run({"x0": x})["y0"], np.nonzero(x), strict=True)


@pytest.mark.parametrize("length", [400, 2048, 1031], ids=["direct", "factored", "prime"])
def test_long_transforms(length):
    x = weights(2, length, 2)
    actual = load(one_node("DFT", fed(*x.shape))).compile(backends=["cpu"]).run({"x0": x})["y0"]
    np.testing.assert_allclose(actual @ [1, 1j], np.fft.fft(x @ [1, 1j]), atol=2e-4)


def test_suppression_is_saved_as_it_was_loaded(tmp_path):
    inputs = {"x0": weights(1, 9, 4), "x1": weights(1, 3, 9)}
    model = load(CASES["suppression"])
    model.save(tmp_path / "saved.onnx")
    actual = open_runner((tmp_path / "saved.onnx").read_bytes())(inputs)["y0"]
    np.testing.assert_array_equal(actual, model.compile().run(inputs)["y0"])


def test_a_top_k_beyond_the_axis_is_an_error():
    session = load(one_node("TopK", fed("w"), ints(4), outputs=2)).compile()
    with pytest.raises(dunnock.DunnockError, match="TopK 'tested'"):
        session.run({"x0": weights(3)})
