"""Shapes that a file states or computes, at sizes that its author did not try."""

import itertools

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import dunnock
from tests.onnx_import.models import fed, from_text, load, one_node, run_oracle, weights


@pytest.mark.parametrize("target", ["s = Shape (z)", "h = Shape <end = 1> (z) s = Concat <axis = 0> (h, rest)"])
def test_a_reshape_to_an_extent_that_turns_out_0_agrees_or_is_refused(target):
    model = from_text(
        f"(float[a, b] x, float[c, d] z) => (y) <int64[1] rest = {{-1}}> {{ {target} y = Reshape (x, s) }}"
    )
    session = load(model).compile(backends=["reference"])
    refused = 0
    for sizes in itertools.product((0, 2), repeat=4):
        inputs = {"x": np.ones(sizes[:2], np.float32), "z": np.ones(sizes[2:], np.float32)}
        try:
            (expected,) = run_oracle(model, inputs)
        except Fail:
            continue
        try:
            assert session.run(inputs)["y"].shape == expected.shape, sizes
        except dunnock.DunnockError as failure:
            assert any(wanted == 0 != had for had, wanted in zip(sizes[:2], sizes[2:]))
            refused += "a 0 would copy" in str(failure)
    assert refused


@pytest.mark.parametrize("length", [5, 7, 8])
def test_a_transposed_convolution_does_not_fill_its_output_shape_with_zeros(length):
    model = one_node("ConvTranspose", fed(1, 1, "n"), weights(1, 1, 3), strides=[2], output_shape=[length])
    session = load(model).compile(threads=1)
    inputs = {"x0": weights(1, 1, 3)}
    np.testing.assert_allclose(session.run(inputs)["y0"], run_oracle(model, inputs)[0], atol=1e-6)
    with pytest.raises(dunnock.DunnockError, match="too small for its output_shape"):
        session.run({"x0": weights(1, 1, 1)})
