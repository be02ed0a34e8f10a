"""The public interface, as a program meets it."""

import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import numpy_helper

import dunnock
from tests.onnx_import.models import fed, from_text, load, one_node, run_oracle, weights

BOTH = pytest.mark.parametrize("backend", ["cpu", "reference"])


@pytest.fixture(scope="module")
def proto():
    model = from_text("""(float[batch, 64] x, float[batch, 1] gain) => (float[batch, 300] y, float[batch, 300] hidden) {
        product = MatMul(x, w)
        scaled = Mul(product, gain)
        shares = Softmax(scaled)
        hidden = Relu(shares)
        y = Sub(hidden, gain)
    }""")
    model.graph.initializer.append(numpy_helper.from_array(weights(64, 300), "w"))
    return model


@pytest.fixture(scope="module")
def model(proto):
    return load(proto)


def batch_of(size):
    return {"x": weights(size, 64), "gain": weights(size, 1)}


def assert_right(outputs, proto, inputs):
    for actual, expected in zip(outputs.values(), run_oracle(proto, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_a_model_describes_itself(model):
    assert [(info.name, info.dtype, info.shape) for info in model.inputs] == [
        ("x", np.float32, ("batch", 64)),
        ("gain", np.float32, ("batch", 1)),
    ]
    assert [(info.name, info.shape, info.quantization) for info in model.outputs] == [
        ("y", ("batch", 300), None),
        ("hidden", ("batch", 300), None),
    ]
    np.testing.assert_array_equal(model.weights["w"], weights(64, 300))
    with pytest.raises(ValueError, match="read-only"):
        model.weights["w"][0, 0] = 1
    with pytest.raises(TypeError):
        model.weights["w"] = None


def test_a_pickled_model_is_whole_and_holds_its_weights_once(model, proto):
    pickled = pickle.dumps(model)
    copy = pickle.loads(pickled)
    assert len(pickled) < 1.2 * model.weights["w"].nbytes
    assert not copy.weights["w"].flags.writeable
    assert_right(copy.compile().run(batch_of(3)), proto, batch_of(3))


@BOTH
def test_outputs_belong_to_the_caller_whatever_sizes_follow(model, proto, backend):
    session = model.compile(backends=[backend], shapes={"x": (2, 64)})
    sizes = [2, 0, 1, 300, *range(3, 80), 2]
    for size, outputs in [(size, session.run(batch_of(size))) for size in sizes]:
        assert list(outputs) == ["y", "hidden"]
        assert all(array.flags.owndata and array.flags.writeable for array in outputs.values())
        assert_right(outputs, proto, batch_of(size))


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: np.frombuffer(b" " + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        lambda x: x.astype(x.dtype.newbyteorder()),
    ],
    ids=["column-major", "strided", "reversed", "read-only", "misaligned", "other-byte-order"],
)
def test_any_layout_of_an_array_gives_the_same_answer(model, disguise):
    session, inputs = model.compile(backends=["cpu"]), batch_of(5)
    disguised = {name: disguise(array) for name, array in inputs.items()}
    np.testing.assert_array_equal(session.run(disguised)["y"], session.run(inputs)["y"])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"x": weights(2, 64).astype(np.float64)}, "'x' must be float32, but is float64"),
        ({"x": weights(64)}, r"'x' must have the shape \[batch, 64\], but has \[64\]"),
        ({"x": weights(2, 65)}, "make axis 1 of size 64, not 65"),
        ({"x": weights(3, 64)}, r"'gain' .* has \[2, 1\], while 'batch' is 3 in input 'x'"),
        ({"x": [[0.0] * 64] * 2}, "'x' must be a NumPy array of float32.* but is a list"),
        ({"X": weights(2, 64)}, r"no input 'X'.\n.*'x', 'gain'"),
    ],
)
def test_a_wrong_input_is_named_and_the_session_goes_on(model, proto, change, said):
    session = model.compile()
    with pytest.raises(dunnock.DunnockError, match=said):
        session.run(batch_of(2) | change)
    assert_right(session.run(batch_of(2)), proto, batch_of(2))


def test_all_wrong_inputs_are_reported_at_once(model):
    with pytest.raises(dunnock.DunnockError) as caught:
        model.compile().run({"x": np.zeros((2, 63), np.int8), "gian": weights(2, 1)})
    assert len(caught.value.problems) == 4
    assert all(problem.remedy for problem in caught.value.problems)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"backends": "cpu"}, "must be a list"),
        ({"backends": []}, "must be a list"),
        ({"backends": ["gpu"]}, "no back end called 'gpu'"),
        ({"threads": 0}, "threads must be"),
        ({"threads": 1.5}, "threads must be"),
        ({"precision": "int4"}, "no precision called 'int4'"),
        ({"shapes": {"image": (1, 64)}}, "no input 'image'"),
        ({"shapes": {"x": (-1, 64)}}, "keep 'batch' from 0"),
        ({"shapes": (1, 64)}, "shapes must map"),
    ],
)
def test_a_wrong_option_is_refused(model, options, said):
    with pytest.raises(dunnock.DunnockError, match=said):
        model.compile(**options)


@BOTH
@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_index_out_of_range_names_its_node(backend, index):
    session = load(one_node("Gather", weights(5, 900), fed("n", dtype="int64"))).compile(backends=[backend], threads=2)
    indices = np.zeros(500, np.int64)
    indices[400] = index
    with pytest.raises(dunnock.DunnockError, match=f"(?s)Gather 'tested': index {index} .* from -5 to 4"):
        session.run({"x1": indices})
    np.testing.assert_array_equal(session.run({"x1": np.array([-5, 4])})["y0"], weights(5, 900)[[0, 4]])


@BOTH
def test_sizes_that_break_a_later_node_name_that_node(backend):
    session = load(one_node("Conv", fed(1, 2, "h", "w"), weights(3, 2, 5, 5))).compile(backends=[backend])
    with pytest.raises(dunnock.DunnockError, match=r"Conv 'tested': its window spans 5 .* only 4"):
        session.run({"x0": weights(1, 2, 4, 9)})


def test_nothing_outside_the_list_is_used_and_a_fallback_says_why():
    proto = from_text("""(int32[n, 3] x) => (int32[n, 3] y) <int32[3, 3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9}> {
        [before] doubled = Add(x, x)
        [whole] product = MatMul(doubled, w)
        [after] y = Sub(product, doubled)
    }""")
    with pytest.raises(dunnock.DunnockError, match=r"(?s)MatMul 'whole'.*not int32.*add 'reference'"):
        load(proto).compile(backends=["cpu"])
    session, inputs = load(proto).compile(), {"x": np.arange(12, dtype=np.int32).reshape(4, 3)}
    (fallback,) = session.fallbacks
    assert (fallback.node, fallback.operator, fallback.backend) == ("whole", "MatMul", "reference")
    assert "int32" in fallback.reason
    assert_right(session.run(inputs), proto, inputs)


def test_memory_is_known_before_a_run_and_a_run_allocates_only_its_outputs(model):
    with pytest.raises(dunnock.DunnockError, match="shapes="):
        _ = model.compile().memory
    session = model.compile(backends=["cpu"], shapes={"x": (1000, 64)})
    memory, inputs = session.memory, batch_of(1000)
    assert memory.activations == 1000 * 300 * 4
    assert model.weights["w"].nbytes <= memory.weights < 1.1 * model.weights["w"].nbytes
    assert memory.total == memory.weights + memory.activations + memory.scratch
    session.run(inputs)
    tracemalloc.start()
    outputs = session.run(inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(array.nbytes for array in outputs.values()) + 8000


def test_the_bytes_do_not_depend_on_threads_or_on_other_callers(model):
    alone = model.compile(threads=1)
    sessions = [model.compile(threads=threads) for threads in (2, 2, 5)]

    def call(number):
        inputs = batch_of(100 + number % 7)
        return np.array_equal(sessions[number % 3].run(inputs)["y"], alone.run(inputs)["y"])

    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(call, range(400)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_use_its_parent_s_session(model):
    session, inputs = model.compile(threads=2), batch_of(200)
    expected = session.run(inputs)["y"]
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if np.array_equal(session.run(inputs)["y"], expected) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_importing_is_light_and_exiting_with_live_workers_is_clean(proto, tmp_path):
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    script = """
import sys, numpy, dunnock
assert not {"llvmlite", "onnx", "huggingface_hub"} & set(sys.modules)
session = dunnock.load("model.onnx").compile(threads=4)
session.run({"x": numpy.ones((500, 64), "f"), "gain": numpy.ones((500, 1), "f")})
assert "huggingface_hub" not in sys.modules
"""
    finished = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, timeout=120)
    assert (finished.returncode, finished.stderr) == (0, b"")
