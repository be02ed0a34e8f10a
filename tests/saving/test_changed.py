"""Models that can no longer be saved as the nodes that they were loaded from."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import dunnock
from dunnock import train
from dunnock.api.contents import check_saveable
from dunnock.api.model import module_of
from tests.onnx_import.models import fed, from_text, load, one_node, run_oracle, weights
from tests.onnx_import.test_random import COUNT, FIVE_SIGMA, assert_distributed
from tests.saving.files import open_runner, saved_bytes
from tests.test_staged_everywhere import branching, four_bits


def changed(file):
    return train.with_weights(load(file), {})


def runners(model, folder):
    contents = saved_bytes(model, folder)
    return open_runner(contents), dunnock.load(contents).compile(backends=["reference"]).run


def with_initializers(text, opset=21, **arrays):
    file = from_text(text, opset)
    file.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return file


def is_normal(y):
    assert_distributed(y, lambda x: (1 + math.erf((x - 3) / 2 / math.sqrt(2))) / 2)


def is_uniform(y):
    assert_distributed(y, lambda x: (x + 1) / 4)


def takes(shares):
    def check(y):
        values, counts = np.unique(y, return_counts=True)
        np.testing.assert_allclose(values, list(shares))
        np.testing.assert_allclose(counts / y.size, list(shares.values()), atol=FIVE_SIGMA / 2)

    return check


QUARTERS = np.full(COUNT, 0.25, np.float32)
RANDOM = {
    "RandomNormal": ([], {"shape": [COUNT], "mean": 3.0, "scale": 2.0}, None, is_normal),
    "RandomNormalLike": ([fed("n")], {"mean": 3.0, "scale": 2.0, "dtype": 11}, QUARTERS, is_normal),
    "RandomUniform": ([], {"shape": [COUNT], "low": -1.0, "high": 3.0}, None, is_uniform),
    "RandomUniformLike": ([fed("n")], {"low": -1.0, "high": 3.0}, QUARTERS, is_uniform),
    "Bernoulli": ([fed("n")], {}, QUARTERS, takes({0: 0.75, 1: 0.25})),
    "Multinomial": ([fed("n", 2)], {"sample_size": COUNT}, np.log(np.float32([[1, 3]])), takes({0: 0.25, 1: 0.75})),
    "Dropout": ([fed("n"), np.float32(0.2), np.True_], {}, QUARTERS, takes({0: 0.2, 0.3125: 0.8})),
}


@pytest.mark.parametrize("is_seeded", [False, True])
@pytest.mark.parametrize("operator", RANDOM)
def test_random_operators_stay_random(operator, is_seeded, tmp_path):
    operands, attributes, x, check = RANDOM[operator]
    seed = {"seed": 7 if operator == "Dropout" else 7.5} if is_seeded else {}
    model = changed(one_node(operator, *operands, **attributes, **seed))
    inputs = {} if x is None else {"x0": x}
    draws = [[run(inputs)["y0"] for _ in range(2)] for run in runners(model, tmp_path)]
    for first, second in draws:
        assert not np.array_equal(first, second)
        check(second)
    before = model.compile(backends=["reference"]).run(inputs)["y0"]
    assert np.array_equal(draws[1][0], before) == is_seeded


def test_equal_random_nodes_are_not_merged(tmp_path):
    text = "(float x) => (float a, float b) { a = RandomUniformLike(x)  b = RandomUniformLike(x) }"
    for run in runners(changed(from_text(text)), tmp_path):
        a, b = run({"x": np.zeros((), np.float32)}).values()
        assert a != b


def test_the_turns_of_a_seeded_loop_draw_apart(tmp_path):
    text = """() => (float[3, 4] y) <int64 turns = {3}, bool go = {1}> {
        y = Loop(turns, go) <body = body (int64 turn, bool on) => (bool still, float[4] drawn) {
            still = Identity(on)  drawn = RandomUniform <shape = [4], seed = 1.0> ()
        }>
    }"""
    for run in runners(changed(from_text(text)), tmp_path):
        assert np.unique(run({})["y"]).size == 12


def test_bfloat16_rounds_where_the_model_does(tmp_path):
    text = """(float[n, 4] x) => (float[n, 3] y) {
        narrow = Cast <to = 16> (x)  turned = Transpose(w)  product = MatMul(narrow, turned)
        shifted = Add(product, b)  positive = Relu(shifted)  y = Cast <to = 1> (positive)
    }"""
    x, w, b = weights(5, 4), weights(3, 4).astype(ml_dtypes.bfloat16), weights(3).astype(ml_dtypes.bfloat16)
    model = changed(with_initializers(text, w=w, b=b))
    exact = x.astype(w.dtype).astype(np.float64) @ w.astype(np.float64).T + b.astype(np.float64)
    for run in runners(model, tmp_path):
        np.testing.assert_array_equal(run({"x": x})["y"], np.maximum(exact, 0).astype(w.dtype).astype(np.float32))
    np.testing.assert_array_equal(dunnock.load(tmp_path / "saved.onnx").weights["w"], w, strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "int4", "uint4", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_weights_keep_their_type(dtype, tmp_path):
    reading = "Cast <to = 1> (w)" if dtype == "bfloat16" else "DequantizeLinear(w, scale)"
    text = f"(float[n, 3] x) => (float[n, 3] y) <float scale = {{1}}> {{ real = {reading}  y = MatMul(x, real) }}"
    x, w = weights(2, 3), (np.arange(9).reshape(3, 3) % 7).astype(getattr(ml_dtypes, dtype))
    for run in runners(changed(with_initializers(text, w=w)), tmp_path):
        np.testing.assert_allclose(run({"x": x})["y"], x @ w.astype(np.float32), rtol=1e-5)
    np.testing.assert_array_equal(dunnock.load(tmp_path / "saved.onnx").weights["w"], w, strict=True)


def lstm():
    operands = fed("t", "n", 4), weights(2, 12, 4), weights(2, 12, 3), weights(2, 24)
    return one_node("LSTM", *operands, hidden_size=3, direction="bidirectional", outputs=3)


def float16():
    return one_node("Gemm", fed("n", 4, dtype="float16"), weights(4, 3).astype("float16"), weights(3).astype("float16"))


@pytest.mark.parametrize(("make", "tolerance"), [(four_bits, 1e-4), (lstm, 1e-5), (float16, 2e-3)])
def test_it_agrees_with_the_original_in_onnx_runtime(make, tolerance, tmp_path):
    model = changed(make())
    inputs = {
        info.name: weights(*(2 if isinstance(extent, str) else extent for extent in info.shape)).astype(info.dtype)
        for info in model.inputs
    }
    for run in runners(model, tmp_path):
        for actual, expected in zip(run(inputs).values(), run_oracle(make(), inputs), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


def test_the_weights_of_a_part_that_is_cut_off_are_not_saved(tmp_path):
    text = "(float[n, 3] x) => (float[n, 2] y) { hidden = MatMul(x, first)  y = MatMul(hidden, last) }"
    cut = load(with_initializers(text, first=weights(3, 4), last=weights(4, 2))).with_outputs(["hidden"])
    assert [tensor.name for tensor in onnx.load_from_string(saved_bytes(cut, tmp_path)).graph.initializer] == ["first"]
    assert list(cut.with_outputs(["y"]).weights) == ["first", "last"]


def with_text():
    return from_text("(string[n] x) => (float[n] y) { y = Cast <to = 1> (x) }")


@pytest.mark.parametrize(("make", "cause"), [(with_text, "text"), (branching, "whole graph")])
def test_what_is_saved_only_unchanged_is_told_ahead(make, cause):
    check_saveable(module_of(load(make())))
    with pytest.raises(dunnock.DunnockError, match=cause):
        check_saveable(module_of(load(make())), changed=True)


@pytest.mark.parametrize("is_changed", [False, True])
def test_checking_ahead_copies_no_weights(is_changed, monkeypatch, tmp_path):
    model = load(float16())
    monkeypatch.delattr(numpy_helper, "from_array")
    check_saveable(module_of(model), changed=is_changed)
    with pytest.raises(AttributeError, match="from_array"):
        model.save(tmp_path / "m.onnx")


@pytest.mark.parametrize("name", ["m.tflite.gz", "M.INI", "m.ini", "m.bin", "m.pt", "m.ort", "m.json", "m.onnx.gz"])
def test_a_name_of_another_format_is_refused(name, tmp_path):
    with pytest.raises(dunnock.DunnockError, match=r"(?s)saved as ONNX.*'[mM]\.onnx'"):
        load(float16()).save(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["m", "m.ONNX", "m.onnx.tmp", "model_v1.2", "m.tflite.onnx"])
def test_a_name_that_promises_no_other_format_is_written(name, tmp_path):
    load(float16()).save(tmp_path / name)
    onnx.checker.check_model((tmp_path / name).read_bytes())
