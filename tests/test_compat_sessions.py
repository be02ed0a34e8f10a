"""What programs do with an ONNX Runtime session besides `run`. Each case is put to the real one too."""

import json
import queue
import threading
import time

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper

from dunnock import DunnockError
from dunnock.compat import onnxruntime as ours
from tests.onnx_import.models import floats, from_text

X = floats([1, 2], [3, 4])
pytestmark = pytest.mark.parametrize("ort", [ours, onnxruntime], ids=["ours", "real"])


def contents(text="(float[n, 2] x, float[2] gain) => (float[n, 2] y, float[n, 2] z) { y = Mul(x, gain) z = Neg(x) }"):
    model = from_text(text)
    if "gain" in text:
        model.graph.initializer.append(numpy_helper.from_array(floats(2, 3), "gain"))
    return model.SerializeToString()


def errors(ort):
    return ort.capi.onnxruntime_pybind11_state


def test_an_initialiser_is_overridden_for_one_run(ort):
    session = ort.InferenceSession(contents())
    assert [(a.name, a.type, a.shape) for a in session.get_overridable_initializers()] == [
        ("gain", "tensor(float)", [2])
    ]
    assert [arg.name for arg in session.get_inputs()] == ["x"]
    for feed, gain in (({"gain": floats(5, 7)}, [5, 7]), ({}, [2, 3]), ({"gain": floats(0, 1)}, [0, 1])):
        np.testing.assert_array_equal(session.run(["y"], {"x": X, **feed})[0], X * gain)


def test_options_that_change_the_model(ort, tmp_path):
    options, gain = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(floats(9, 8))
    options.add_initializer("gain", gain)
    options.add_free_dimension_override_by_name("n", 2)
    options.optimized_model_filepath = str(tmp_path / "kept.onnx")
    session = ort.InferenceSession(contents(), options)
    assert session.get_inputs()[0].shape == [2, 2]
    np.testing.assert_array_equal(session.run(["y"], {"x": X})[0], X * [9, 8])
    assert onnxruntime.InferenceSession(tmp_path / "kept.onnx").get_inputs()[0].shape == [2, 2]


def test_binding_follows_the_callers_memory(ort):
    session, x, y = ort.InferenceSession(contents()), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(y, x * [2, 3])
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [-x, y])
    assert binding.get_outputs()[1].data_ptr() == y.ctypes.data
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32))
    with pytest.raises((RuntimeError, errors(ort).Fail, errors(ort).InvalidArgument)):
        session.run_with_iobinding(binding)


def test_values(ort):
    value = ort.OrtValue.ortvalue_from_numpy(X.copy())
    assert (value.shape(), value.data_type(), value.element_type(), value.device_name()) == (
        [2, 2],
        "tensor(float)",
        1,
        "cpu",
    )
    value.update_inplace(X * 2)
    session = ort.InferenceSession(contents())
    np.testing.assert_array_equal(session.run_with_ort_values(["z"], {"x": value})[0].numpy(), -2 * X)
    np.testing.assert_array_equal(session.run(["z"], {"x": value})[0], -2 * X)


def test_run_async(ort):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(contents(), options)
    session.run_async(["z"], {"x": X}, lambda *answer: answers.put(answer), "mine")
    results, tag, failure = answers.get(timeout=60)
    assert (results[0].tolist(), tag, failure) == ((-X).tolist(), "mine", "")
    session.run_async(["z"], {"x": X[0]}, lambda *answer: answers.put(answer), "mine")
    assert "x" in answers.get(timeout=60)[2]


def test_terminating_a_run(ort):
    text = """(int64 turns, float[64, 64] x) => (float[64, 64] y) {
        y = Loop(turns, "", x) <body = g (int64 i, bool go, float[64, 64] a) => (bool on, float[64, 64] b) {
            on = Identity(go)  square = MatMul(a, a)  b = Tanh(square)
        }>
    }"""
    session, options = ort.InferenceSession(contents(text)), ort.RunOptions()
    feed = {"turns": np.array(2), "x": np.eye(64, dtype=np.float32)}
    (expected,) = session.run(None, feed, options)
    threading.Thread(target=lambda: (time.sleep(0.1), setattr(options, "terminate", True))).start()
    for turns in (10**12, 2):
        with pytest.raises(errors(ort).Fail, match="terminate flag"):
            session.run(None, feed | {"turns": np.array(turns)}, options)
    options.terminate = False
    np.testing.assert_array_equal(session.run(None, feed, options)[0], expected)


def test_a_scalar_with_one_element(ort):
    session = ort.InferenceSession(contents("(float[2, 2] x, float s) => (float[2, 2] y) { y = Mul(x, s) }"))
    np.testing.assert_array_equal(session.run(None, {"x": X, "s": floats(3)})[0], 3 * X)


def test_exceptions(ort, tmp_path):
    session, kinds = ort.InferenceSession(contents()), errors(ort)
    for kind, call in (
        (kinds.NoSuchFile, lambda: ort.InferenceSession(tmp_path / "absent.onnx")),
        (kinds.InvalidProtobuf, lambda: ort.InferenceSession(b"no model at all")),
        (kinds.InvalidGraph, lambda: ort.InferenceSession(contents("(float x) => (float y) { y = Sing(x) }"))),
        (kinds.InvalidArgument, lambda: session.run(None, {"x": X.astype(np.float64)})),
        (kinds.InvalidArgument, lambda: session.run(["absent"], {"x": X})),
        (ValueError, lambda: session.run(None, {})),
    ):
        with pytest.raises(kind) as raised:
            call()
        assert isinstance(raised.value, DunnockError) == (ort is ours)


def test_private_attributes_and_profiling(ort, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(contents())
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    assert (session._model_path, session._model_bytes, session._providers) == (
        str(path),
        None,
        ["CPUExecutionProvider"],
    )
    assert [arg.name for arg in (*session._inputs_meta, *session._outputs_meta)] == ["x", "y", "z"]
    np.testing.assert_array_equal(session._sess.run(["z"], {"x": X}, None)[0], -X)
    with open(session.end_profiling()) as file:
        assert [event["name"] for event in json.load(file)].count("model_run") == 1
