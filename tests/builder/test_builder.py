"""The rules that every call shares, and asking before building."""

import pickle
import tracemalloc

import numpy as np
import onnxruntime
import pytest

import dunnock
from dunnock import DunnockError, GraphBuilder, Quantization, TensorInfo, train
from tests.builder import oracles

HALVES = Quantization(scale=0.5, zero_point=3)


def causes(function, *arguments, **options):
    with pytest.raises(DunnockError) as caught:
        function(*arguments, **options)
    return [problem.cause for problem in caught.value.problems]


def test_a_call_reports_every_broken_rule_and_leaves_the_builder_usable():
    g = GraphBuilder()
    x, weights = g.input("x", np.float32, (1, 8, 8, 3)), np.zeros((4, 3, 3, 5), np.float32)
    found = causes(g.conv, x, weights, np.zeros(7, np.float32), strides=0, name="stem")
    assert len(found) == 3
    assert all(any(word in cause for cause in found) for word in ("bias", "5 channels", "strides"))
    assert g.conv(x, weights[..., :3], name="stem").shape == (1, 6, 6, 4)
    assert "already called 'stem'" in causes(g.relu, x, name="stem")[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, x, q: g.add(x, q), "one type"),
        (lambda g, x, q: g.add(x, np.ones(4, np.float32)), "do not broadcast"),
        (lambda g, x, q: g.logical_and(q, q), "must not be quantised"),
        (lambda g, x, q: g.add(q, g.quantize(x, np.uint8, Quantization(scale=2))), "no quantisation"),
        (lambda g, x, q: g.take(x, np.int32([2]), axis=0), "out of range"),
        (lambda g, x, q: g.relu(GraphBuilder().input("x", np.float32, ())), "another builder"),
        (lambda g, x, q: g.relu(x, colour="red"), "no option 'colour'"),
        (lambda g, x, q: g.input("x", np.float32, ()), "already called"),
        (lambda g, x, q: g.input("y", np.uint8, (2,), quantization=Quantization(scale=0)), "above 0"),
        (lambda g, x, q: g.input("y", np.int8, (2,), quantization=Quantization(scale=(1, 2, 3), axis=0)), "do not fit"),
        (lambda g, x, q: g.constant([300], dtype=np.uint8), "cannot hold 300"),
        (lambda g, x, q: g.build({}), "needs outputs"),
    ],
)
def test_a_mistake_is_refused_at_its_call(call, message):
    g = GraphBuilder()
    x, q = g.input("x", np.float32, (2, 3)), g.input("q", np.uint8, (2, 3), quantization=HALVES)
    assert message in causes(call, g, x, q)[0]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_any_byte_but_zero_is_true(backend):
    g, flags = GraphBuilder(), np.uint8([0, 1, 2, 255]).view(bool)
    x = g.input("x", bool, (4,))
    outputs = {"and": g.logical_and(x, flags[::-1]), "not": g.logical_not(x), "same": g.equal(x, True), "sum": g.sum(x)}
    found = g.build(outputs).compile(backends=[backend]).run({"x": flags})
    assert [np.uint8(x).tolist() for x in found.values()] == [[0, 1, 1, 0], [1, 0, 0, 0], [0, 1, 1, 1], 3]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("zero_point", [7, -43, 300])
def test_a_quantised_convolution_is_its_real_one_rounded(backend, zero_point):
    g, rng, scales = GraphBuilder(), np.random.default_rng(0), np.float32([1, 2, 4]) / 1024
    x, w, bias = rng.integers(0, 256, (1, 5, 5, 2), np.uint8), rng.integers(-9, 9, (3, 3, 3, 2), np.int8), [50, -9, 0]
    y = g.conv(
        g.input("x", np.uint8, x.shape, quantization=Quantization(scale=0.5, zero_point=zero_point)),
        g.constant(w, quantization=Quantization(scale=scales, axis=0)),
        np.int32(bias),
        padding="same",
        quantization=Quantization(scale=1 / 16, zero_point=128),
    )
    sums = oracles.ort_last(
        "Conv", np.float32(x) - zero_point, oracles.first(np.float32(w)), np.float32(bias), pads=[1] * 4
    )
    found = g.build({"y": y}).compile(backends=[backend]).run({"x": x})["y"]
    np.testing.assert_array_equal(found, oracles.stored(sums * scales / 2, 1 / 16, 128, np.uint8))


def test_a_built_model_is_like_any_other(tmp_path):
    g, rng = GraphBuilder(), np.random.default_rng(0)
    x = g.input("x", np.float32, ("batch", 4))
    y = g.linear(x, g.constant(np.zeros((2, 4), np.float32), name="w"))
    model = pickle.loads(pickle.dumps(g.build({"y": g.reshape(y, (x.shape[0], 2))})))
    assert model.outputs[0].shape == ("batch", 2)
    data, truth = rng.standard_normal((64, 4), np.float32), rng.standard_normal((2, 4), np.float32)
    trainer = train.Trainer(model, loss="mse", optimizer=train.SGD(learning_rate=0.3))
    trainer.fit(list(zip(data, data @ truth.T)), epochs=20)
    trainer.model.save(tmp_path / "m.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": data})
    np.testing.assert_allclose(found, data @ truth.T, atol=1e-3)


def test_a_query_infers_without_allocating_and_gives_every_broken_rule():
    image, filters = (TensorInfo(dtype=np.float32, shape=shape) for shape in [(4096, 4096, 4096, 3), (8, 3, 3, 3)])
    dunnock.query("relu", filters, backend="cpu")
    tracemalloc.start()
    report = dunnock.query("conv", image, filters, strides=2, backend="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.ok and report.outputs[0].shape == (4096, 2047, 2047, 8) and peak < 2e6
    report = dunnock.query(
        "conv", image, filters, np.zeros(7, np.float32), outputs=[TensorInfo(dtype=np.int8, shape=(1,))]
    )
    assert [word in problem.cause for word, problem in zip(("bias", "shape", "type"), report.problems)] == [True] * 3


def test_a_query_says_what_a_back_end_lacks():
    wide = TensorInfo(dtype=np.float64, shape=(3, 3))
    assert dunnock.query("matmul", wide, wide, backend="reference")
    report = dunnock.query("matmul", wide, wide, backend="cpu")
    assert not report and "for float32, not float64" in str(report)
    assert "no operator" in causes(dunnock.query, "convolve", wide)[0]


def test_backward_slices_of_a_dynamic_axis_are_numpys():
    g, parts = GraphBuilder(), [np.s_[start:stop:-1] for start in (-5, -3, -1, 1, 7) for stop in (None, -9, 0)]
    x = g.input("x", np.float32, ("n",))
    session = g.build({str(part): g.slice(x, part) for part in parts}).compile()
    for array in (np.arange(length, dtype=np.float32) for length in (1, 3, 6)):
        assert [y.tolist() for y in session.run({"x": array}).values()] == [array[part].tolist() for part in parts]


def test_a_float_state_leaves_the_type_of_the_result_to_the_caller():
    g, square = GraphBuilder(), np.eye(2, dtype=np.float32)
    x = g.input("x", np.float32, (3, 2, 2))
    outputs, _ = g.rnn(x, square, square, state=square, dtype=np.int8, quantization=HALVES)
    assert (outputs.dtype, outputs.quantization) == (np.int8, HALVES)


def test_the_mean_of_unsigned_integers_is_unsigned():
    g = GraphBuilder()
    session = g.build({"y": g.mean(g.input("x", np.uint64, (2,)))}).compile()
    assert session.run({"x": np.array([2**63, 0], np.uint64)})["y"] == 2**62
