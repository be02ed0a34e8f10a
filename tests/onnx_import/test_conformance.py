"""All of ONNX's node tests, through the ONNX back-end protocol and with their own tolerances."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import dunnock
from tests.onnx_import.models import IR_VERSION, run_oracle
from tests.onnx_import.node_cases import assert_similar, check_case, inputs_of, node_cases, run_case

BACKENDS = ["cpu", "reference"]
TOTAL = 2228
SHARES = 40

RANDOM = [
    *(f"test_bernoulli{kind}{form}" for kind in ("", "_double", "_seed") for form in ("", "_expanded")),
    *(f"test_training_dropout{kind}" for kind in ("", "_mask", "_default", "_default_mask")),
]
"""They expect the draws of NumPy's generator. test_random.py tests the distributions."""

ROUNDING_NOISE = [
    "test_attention_4d_causal_fp16",
    "test_attention_4d_causal_fp16_expanded",
    "test_dft_inverse",
    "test_dft_inverse_opset19",
]
"""They expect one implementation's rounding errors. Wherever we differ, we are nearer to the exact result."""

AS_ONNX_RUNTIME = [
    # Its divisor counts where a window overhangs the padding. That holds neither an element nor a pad.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # Their graphs take the logarithm of a sum that rounds to 1, but they expect what LogSoftmax itself gives.
    *(
        f"test_logsoftmax_small_log_probability_{dtype}_axis_{axis}_expanded{version}"
        for dtype, axis, version in itertools.product(("float32", "float64"), (0, 1, -1), ("", "_ver18"))
    ),
]

LISTED = {*RANDOM, *ROUNDING_NOISE, *AS_ONNX_RUNTIME}
PASSING = TOTAL - len(LISTED)


def test_every_case_is_run_or_listed():
    assert len(node_cases()) == TOTAL
    assert node_cases().keys() >= LISTED
    assert PASSING >= 2050


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.sampled(4)
def test_node_cases(share):
    failures = []
    for name in sorted(node_cases().keys() - LISTED)[share::SHARES]:
        try:
            check_case(node_cases()[name], BACKENDS)
        except (AssertionError, dunnock.DunnockError) as failure:
            failures.append(f"{name}: {failure}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("name", RANDOM)
def test_random_cases_give_the_expected_types(name):
    ((actual, expected),) = run_case(node_cases()[name], BACKENDS)
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]


@pytest.mark.parametrize("name", ROUNDING_NOISE)
def test_float64_sides_with_us_against_the_expected_value(name):
    case = node_cases()[name]
    inputs = {key: x.astype(np.float64) if x.dtype.kind == "f" else x for key, x in inputs_of(case).items()}
    whole = node_cases()[name.removesuffix("_expanded")].model
    (((actual,), (expected,)),) = run_case(case, BACKENDS)
    exact = ReferenceEvaluator(whole).run(None, inputs)[0]
    assert_similar(actual, exact.astype(expected.dtype), case)
    is_disputed = ~np.isclose(actual.astype(np.float64), expected.astype(np.float64), case.rtol, case.atol)
    assert is_disputed.any()
    assert (np.abs(actual - exact) < np.abs(expected - exact))[is_disputed].all()


@pytest.mark.parametrize("name", AS_ONNX_RUNTIME)
def test_onnx_runtime_sides_with_us_against_the_expected_value(name):
    case = node_cases()[name]
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.ir_version = IR_VERSION
    (((actual,), (expected,)),) = run_case(case, BACKENDS)
    (peer,) = run_oracle(model, inputs_of(case))
    assert_similar(actual, peer, case)
    assert not np.allclose(peer, expected, case.rtol, case.atol)
