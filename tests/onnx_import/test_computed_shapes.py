"""Shapes that a file states or computes, at sizes that its author did not try."""

import itertools

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import dunnock
from tests.onnx_import.models import from_text, load, run_oracle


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
