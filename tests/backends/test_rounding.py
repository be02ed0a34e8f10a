"""Rewrites must not move a result across a step, or out of float32's range. ONNX Runtime, unoptimised, is the judge."""

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper

from dunnock.ir.values import data_of, is_call
from dunnock.passes.batch_norm_folding import multiply_by_reciprocals
from dunnock.passes.pipeline import optimize
from tests.onnx_import.models import floats, from_text, load, weights

MULTIPLES = np.arange(64, dtype=np.float32)[:, None] * floats(41, 0, 0)
ONES = np.ones((3, 1), np.float32)
JUMPS = {
    "nothing": "y = Identity(q)",
    "floor": "y = Floor(q)",
    "ceil": "n = Neg(q) y = Ceil(n)",
    "round": "h = Add(q, half) y = Round(h)",
    "cast": "i = Cast<to = 6>(q) y = Cast<to = 1>(i)",
    "mod": "y = Mod<fmod = 1>(q, one)",
    "comparison": "b = Less(q, steps) y = Cast<to = 1>(b)",
    "sign": "d = Sub(q, steps) y = Sign(d)",
    "quantise": "h = Add(q, half) i = QuantizeLinear(h, one) y = Cast<to = 1>(i)",
    "moved": "t = Transpose(q) j = Concat<axis = 0>(t, t) r = Relu(j) m = ReduceMax<axes = [0]>(r) y = Floor(m)",
    "multiplied": "m = MatMul(q, unit) y = Floor(m)",
}
NUMBERS = {
    "c": np.float32(41),
    "half": np.float32(0.5),
    "one": np.float32(1),
    "unit": floats([1]),
    "steps": np.arange(64, dtype=np.float32)[:, None],
}


def model_of(body, fed, **stored):
    inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in fed.items())
    model = from_text(f"({inputs}) => (float y) {{ {body} }}", opset=17)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in stored.items())
    return model


def assert_as_written(body, fed, rtol=0, **stored):
    model, options = model_of(body, fed, **stored), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, fed)
    np.testing.assert_allclose(load(model).compile(threads=1).run(fed)["y"], expected, rtol=rtol)


@pytest.mark.parametrize("jump", JUMPS.values(), ids=JUMPS)
def test_an_exact_quotient_stays_exact(jump):
    body = f"p = MatMul(x, w) q = Div(p, c) {jump}"
    assert_as_written(body, {"x": MULTIPLES}, w=ONES, **NUMBERS)
    assert_as_written(body, {"x": MULTIPLES, "w": ONES}, **NUMBERS)


def test_a_floor_keeps_a_gain_out_of_any_weights():
    x = np.arange(400, dtype=np.float32)[:, None] * floats(1, 0, 0)
    body = "p = MatMul(x, w) q = Mul(p, c) y = Floor(q)"
    assert_as_written(body, {"x": x}, w=floats([0.01], [0.3], [0.9]), c=np.float32(10))


def test_offsets_are_added_in_their_order():
    body = "p = MatMul(x, w) b = Add(p, big) q = Sub(b, big) y = Floor(q)"
    assert_as_written(body, {"x": MULTIPLES / 7}, w=ONES, big=np.float32(2**23))


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_convolution_of_whole_numbers_is_whole(is_constant):
    x, w = np.rint(weights(1, 64, 16, 16) * 3), np.rint(weights(64, 64, 3, 3) * 3)
    body = "p = Conv<pads = [1, 1, 1, 1]>(x, w) y = Floor(p)"
    assert_as_written(body, {"x": x} if is_constant else {"x": x, "w": w}, **({"w": w} if is_constant else {}))


def test_a_layer_norm_spelled_out_divides():
    body = """m = ReduceMean<axes = [1]>(x) d = Sub(x, m) s = Mul(d, d) v = ReduceMean<axes = [1]>(s)
        e = Add(v, tiny) r = Sqrt(e) q = Div(d, r) y = Floor(q)"""
    x = np.arange(1, 65, dtype=np.float32)[:, None] * floats(1, -1)
    assert_as_written(body, {"x": x}, tiny=np.float32(1e-12))


@pytest.mark.parametrize(("size", "weight", "gain"), [(1e30, 1e-30, 1e-20), (1e30, 1e-10, 1e-32), (1e-25, 1e20, 1e20)])
def test_a_gain_that_would_take_weights_out_of_range_stays_apart(size, weight, gain):
    x, w = np.abs(weights(2, 5)) * np.float32(size), np.abs(weights(5, 2)) * np.float32(weight)
    assert_as_written("p = MatMul(x, w) y = Mul(p, c)", {"x": x}, rtol=1e-5, w=w, c=floats(1, gain))


def test_terms_that_cancel_do_not_overflow():
    w = weights(5, 2)
    w[:2] = 1
    x = floats([2.0**40, -(2.0**40), 0, 0, 0])
    assert_as_written("p = MatMul(x, w) y = Mul(p, c)", {"x": x}, w=w, c=np.float32(1e30))


def optimized(after):
    body = f"p = Conv(x, w) q = BatchNormalization(p, v, v, v, v) {after}"
    model = model_of(body, {"x": weights(1, 4, 6, 6)}, w=weights(5, 4, 3, 3), v=np.abs(weights(5)), **NUMBERS)
    return multiply_by_reciprocals(optimize(load(model)._module.graph, lambda _: False))


@pytest.mark.parametrize(
    "after",
    [
        "y = Relu(q)",
        "y = LeakyRelu(q)",
        "y = MaxPool<kernel_shape = [2, 2]>(q)",
        "i = ArgMax<axis = 1>(q) y = Cast<to = 1>(i)",
        "i = QuantizeLinear(q, one) y = Cast<to = 1>(i)",
        "s = Sigmoid(q) b = Greater(s, half) y = Cast<to = 1>(b)",
    ],
)
def test_batch_norm_still_folds(after):
    (kernel,) = (data for data in map(data_of, optimized(after).nodes) if data is not None and data.shape[:2] == (3, 3))
    gain = np.abs(weights(5)) / np.sqrt(np.abs(weights(5)) + 1e-5)
    np.testing.assert_allclose(kernel, weights(5, 4, 3, 3).transpose(2, 3, 1, 0) * gain, rtol=1e-6)


def test_a_division_after_an_ordinary_sum_is_still_a_product():
    assert not any(is_call(node, "divide") for node in optimized("d = Div(q, c) e = Erf(d) y = Mul(q, e)").nodes)
