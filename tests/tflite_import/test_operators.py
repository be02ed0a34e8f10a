"""Each operator, alone in a file, against LiteRT's reference kernels."""

import numpy as np
import pytest

import dunnock
from benchmarks.agreement import QUANTIZED_TOLERANCE
from dunnock.formats.tflite.converters import BUILTINS
from tests.tflite_import.cases import CASES, Case
from tests.tflite_import.files import write
from tests.tflite_import.peers import BACKENDS, DEFAULT, REFERENCE, distance, litert_results, our_results

LEAST_BUILTINS = 110
WRONG_IN_REFERENCE = {"LOCAL_RESPONSE_NORMALIZATION"}
"""LiteRT's reference kernel leaves the last channel out of each window; its default one does not."""
NEED_SEVERAL_OPERATORS = {
    *("IF", "WHILE", "STABLEHLO_COMPOSITE", "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"),
    "DENSIFY",
}
"""These are tested with control flow and with the kinds of weights."""


def check(case: Case, ours: np.ndarray, peer: np.ndarray, is_quantized: bool) -> None:
    assert (ours.shape, ours.dtype) == (peer.shape, peer.dtype)
    if case.form == "hybrid":
        assert distance([{"": ours}], [{"": peer}]) <= QUANTIZED_TOLERANCE
    elif is_quantized:
        # One step of an 8-bit result, or the same share of a 16-bit one. That is far stricter than 2%.
        assert np.abs(ours.astype(np.int64) - peer).max() <= (1 if ours.itemsize == 1 else 32)
    elif ours.dtype.kind in "fc":
        np.testing.assert_allclose(ours, peer, rtol=1e-5, atol=1e-5 * min(np.abs(peer).max(initial=0), 100))
    else:
        np.testing.assert_array_equal(ours, peer)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.sampled(4)
def test_agrees_with_litert(case: Case):
    subgraph = case.subgraph()
    content = write(subgraph)
    model = dunnock.load(content)
    inputs = {info.name: tensor.sample for info, tensor in zip(model.inputs, subgraph.inputs, strict=True)}
    runs = [inputs] * (3 if any(tensor.fields.get("isVariable") for tensor in subgraph.tensors) else 1)
    expected = litert_results(content, runs, DEFAULT if case.operator in WRONG_IN_REFERENCE else REFERENCE)
    for backends in BACKENDS:
        for ours, peers in zip(our_results(content, runs, backends), expected, strict=True):
            assert list(ours) == list(peers)
            for info in model.outputs:
                check(case, ours[info.name], peers[info.name], info.quantization is not None)


def test_the_cases_cover_every_supported_builtin():
    tried = {case.operator for case in CASES} - {"TFLite_Detection_PostProcess"}
    assert tried == BUILTINS.keys() - NEED_SEVERAL_OPERATORS
    assert len(tried) >= LEAST_BUILTINS
