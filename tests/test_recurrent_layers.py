"""One recurrent operator from every source: its steps, its lengths, and what becomes of it when saved or trained."""

import dataclasses

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import dunnock
from dunnock import train
from dunnock.api.model import module_of
from dunnock.ops.primitives.recurrence import Recurrence
from tests.builder import oracles
from tests.onnx_import import test_recurrent as onnx_layers
from tests.onnx_import.models import load, run_oracle
from tests.saving.files import checked_bytes, open_runner, operators
from tests.tflite_import.cases import CASES
from tests.tflite_import.files import Operator, Subgraph, Tensor, options, write

FEATURES, UNITS = 3, 4
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return np.float32(RANDOM.normal(0, 0.5, shape))


W, R, B = noise(4 * UNITS, FEATURES), noise(4 * UNITS, UNITS), noise(4 * UNITS)
"""The gates are input, forget, cell, output."""


def from_onnx(steps, folder):
    w, r, b = (x.reshape(4, UNITS, -1)[[0, 3, 1, 2]].reshape(1, 4 * UNITS, -1) for x in (W, R, B))
    stored = {"w": w, "r": r, "b": np.hstack([b[..., 0] / 2] * 2), "axis": np.int64([1])}
    nodes = [
        helper.make_node("Transpose", ["x"], ["steps"], perm=[1, 0, 2]),
        helper.make_node("LSTM", ["steps", "w", "r", "b"], ["all"], hidden_size=UNITS),
        helper.make_node("Squeeze", ["all", "axis"], ["outputs"]),
        helper.make_node("Transpose", ["outputs"], ["y"], perm=[1, 0, 2]),
    ]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, steps, w]) for n, w in [("x", 3), ("y", UNITS)])
    graph = helper.make_graph(nodes, "lstm", [x], [y], [numpy_helper.from_array(v, k) for k, v in stored.items()])
    return load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]))


def from_tflite(steps, folder):
    length, signature = (steps, steps) if isinstance(steps, int) else (1, -1)
    x = Tensor((1, length, FEATURES), name="x", fields={"shapeSignature": [1, signature, FEATURES]})
    y = Tensor((1, length, UNITS), name="y")
    w, r, b = (
        [Tensor(part.shape, data=part, name=f"{name}{n}") for n, part in enumerate(np.split(whole, 4))]
        for name, whole in zip("wrb", (W, R, B))
    )
    states = [Tensor((1, UNITS), fields={"isVariable": True}) for _ in range(2)]
    table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4)
    inputs = [x, *w, *r, None, None, None, *b, None, None, *states]
    return dunnock.load(write(Subgraph([x], [Operator("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [y], table)], [y])))


def ini_with(layer, steps, folder):
    text = f"[Model]\nbatch_size = 1\n[x]\ntype = input\ninput_shape = 1:{steps}:{FEATURES}\n"
    (folder / "m.ini").write_text(f"{text}[y]\nunit = {UNITS}\nreturn_sequences = true\n{layer}\n")
    return folder / "m.ini"


def from_ini(steps, folder):
    (folder / "m.bin").write_bytes(b"".join(x.tobytes() for x in (W.T, R.T, B / 2, B / 2)))
    return dunnock.load(ini_with("type = lstm", steps, folder), weights=folder / "m.bin")


def from_builder(steps, folder, **settings):
    g = dunnock.GraphBuilder()
    weights = (g.constant(x, name=name) for name, x in zip("wrb", (W, R, B)))
    x = g.input("x", np.float32, (1, steps, FEATURES))
    return g.build({"y": g.lstm(x, *weights, batch_first=True, **settings)[0]})


SOURCES = [from_onnx, from_tflite, from_ini, from_builder]


def shaped(model, x):
    """An INI's tensors have an axis of channels."""
    return x[:, None] if len(model.inputs[0].shape) == 4 else x


def answer(model, x):
    return model.compile(backends=["cpu"]).run({"x": shaped(model, x)})["y"].reshape(*x.shape[:2], -1)


def expected(x, **settings):
    return oracles.lstm(x.swapaxes(0, 1), W, R, B, **settings)[0].swapaxes(0, 1)


def assert_close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)


def layers_in(model):
    return sum(isinstance(node.op, Recurrence) for node in module_of(model).graph.nodes)


def rewritten(model):
    """Saved by our writer, and not as the file that it was loaded from."""
    return checked_bytes(dunnock.Model(dataclasses.replace(module_of(model))))


@pytest.mark.parametrize("make", SOURCES)
def test_a_hundred_steps_are_one_product_and_one_recurrence(make, tmp_path):
    model, x = make(100, tmp_path), noise(1, 100, FEATURES)
    assert_close(answer(model, x), expected(x))
    kernels = [step.kernel for step in dunnock.profile(model, {"x": shaped(model, x)}, threads=1).steps]
    assert [kernel for kernel in kernels if kernel != "map"] == ["gemm", "recurrence"]
    # The rest set the first states, and copy out the outputs and a TFLite file's last states.
    assert len(kernels) <= (7 if make is from_tflite else 4)


@pytest.mark.parametrize("make", [from_tflite, from_builder])
def test_any_length_runs(make, tmp_path):
    model = make("t", tmp_path)
    for x in (noise(1, 1, FEATURES), noise(1, 9, FEATURES)):
        assert_close(answer(model, x), expected(x))


def test_a_state_goes_on_from_one_length_to_another(tmp_path):
    session, x = from_tflite("t", tmp_path).compile(), noise(1, 9, FEATURES)
    assert_close(np.hstack([session.run({"x": part})["y"] for part in np.split(x, [2], axis=1)]), expected(x))


@pytest.mark.parametrize("case", [case for case in CASES if "SEQUENCE_LSTM" in case.operator], ids=str)
def test_no_tflite_form_is_unrolled(case):
    assert layers_in(dunnock.load(write(case.subgraph()))) == (2 if "BIDIRECTIONAL" in case.operator else 1)


@pytest.mark.parametrize("samples", [1, 6, 9])
def test_many_samples_share_weights_that_are_scaled_bytes(samples):
    units, g = 52, dunnock.GraphBuilder()
    recurrent = np.float32(RANDOM.integers(-127, 128, (4 * units, units))) / 512
    driving, bias, x = noise(4 * units, FEATURES), noise(4 * units), noise(3, samples, FEATURES)
    model = g.build({"y": g.lstm(g.input("x", np.float32, (3, "n", FEATURES)), driving, recurrent, bias)[0]})
    assert_close(model.compile(threads=1).run({"x": x})["y"], oracles.lstm(x, driving, recurrent, bias)[0])


@pytest.mark.parametrize("make", SOURCES)
def test_it_trains_from_a_batch_of_one_and_again_once_saved(make, tmp_path):
    model, x, y = make(3, tmp_path), noise(5, 3, FEATURES), noise(5, 3, UNITS)
    batch = {"x": shaped(model, x)}, shaped(model, y)
    first = train.Trainer(model, loss="mse", optimizer=train.SGD(learning_rate=0.5), batch_size=5)
    assert_close(first.step(*batch), np.mean((expected(x) - y) ** 2))
    contents = checked_bytes(first.model)
    assert operators(contents)["LSTM"] == 1
    reloaded, one = dunnock.load(contents), {"x": shaped(model, x[:1])}
    assert layers_in(reloaded) == 1
    assert_close(open_runner(contents)(one)["y"], first.model.compile().run(one)["y"])
    second = train.Trainer(reloaded, loss="mse", optimizer=train.SGD(learning_rate=0.5), batch_size=5)
    losses = [[trainer.step(*batch) for _ in range(2)] for trainer in (first, second)]
    assert_close(*losses)
    assert losses[0][1] < losses[0][0]


@pytest.mark.parametrize("make", SOURCES)
def test_a_quantised_layer_is_saved_as_itself(make, tmp_path):
    model, x = make(5, tmp_path), noise(1, 5, FEATURES)
    small = dunnock.quantize(model, [{"x": shaped(model, x)}], measure_speed=False, report=lambda _: None)
    contents = checked_bytes(small)
    assert operators(contents)["LSTM"] == 1 and operators(contents)["DequantizeLinear"]
    assert_close(open_runner(contents)({"x": shaped(model, x)})["y"].ravel(), answer(small, x).ravel())
    np.testing.assert_allclose(answer(dunnock.load(contents), x), expected(x), atol=0.03)


@pytest.mark.parametrize(
    ("operator", "settings"),
    [
        ("RNN", {"direction": "reverse", "activations": ["Relu"]}),
        ("RNN", {"lengths": True}),
        ("GRU", {"direction": "bidirectional", "lengths": True}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.6}),
        ("GRU", {"linear_before_reset": 1, "extras": False}),
        ("LSTM", {"direction": "bidirectional", "peepholes": True, "lengths": True}),
        ("LSTM", {"input_forget": 1, "direction": "reverse"}),
        ("LSTM", {"activations": ["HardSigmoid", "Elu", "Tanh"], "activation_alpha": [0.3, 0.7]}),
    ],
    ids=str,
)
def test_onnx_nodes_are_written_again(operator, settings):
    if "activation_alpha" in settings:
        settings = settings | {"activation_beta": [0.4]}
    file = onnx_layers.build(operator, **settings)
    contents = rewritten(load(file))
    assert operators(contents)[operator] and not operators(contents)["Scan"]
    for steps, samples in onnx_layers.SIZES:
        feed = onnx_layers.feed_for(file, steps, samples)
        onnx_layers.assert_close(open_runner(contents)(feed).values(), run_oracle(file, feed))


@pytest.mark.parametrize(
    ("layer", "operator"),
    [
        ("type = rnn", "RNN"),
        ("type = gru", "GRU"),
        ("type = gru\nintegrate_bias = true", "GRU"),
        ("type = gru\nreset_after = false", "GRU"),
        ("type = lstm\nbidirectional = true\ndropout_rate = 0.5", "LSTM"),
        ("type = gru\nreset_after = false\nhidden_state_activation = swish", "Scan"),
        ("type = rnn\nhidden_state_activation = softmax", "Softmax"),
    ],
)
def test_an_ini_layer_is_saved_as_what_has_its_cell(layer, operator, tmp_path):
    path = ini_with(f"{layer}\nbias_initializer = lecun_normal", 4, tmp_path)
    model, x = dunnock.load(path, weights="random"), noise(2, 4, FEATURES)
    contents = checked_bytes(model)
    assert operators(contents)[operator]
    assert_close(open_runner(contents)({"x": x[:, None]})["y"][:, 0], answer(model, x))
    assert_close(answer(dunnock.load(contents), x), answer(model, x))


def test_dropout_between_steps_acts_only_in_training(tmp_path):
    x, y = noise(2, 1, 4, FEATURES), noise(2, 1, 4, UNITS)
    model = dunnock.load(ini_with("type = lstm\ndropout_rate = 1", 4, tmp_path), weights="random")
    assert answer(model, x[:, 0]).all()
    assert_close(train.Trainer(model, loss="mse", batch_size=2).step({"x": x}, y), np.mean(y**2))


def test_coupled_gates_are_saved_as_an_lstm():
    g, x = dunnock.GraphBuilder(), noise(5, 2, FEATURES)
    peepholes = noise(2 * UNITS)
    results = g.lstm(
        g.input("x", np.float32, x.shape), W[UNITS:], R[UNITS:], B[UNITS:], coupled=True, peepholes=peepholes
    )
    model = g.build(dict(zip(("y", "h", "c"), results)))
    contents = checked_bytes(model)
    assert operators(contents)["LSTM"] == 1
    onnx_layers.assert_close(open_runner(contents)({"x": x}).values(), model.compile().run({"x": x}).values())


GAINS, PROJECTION = noise(4 * UNITS) + 1, noise(UNITS, UNITS)
OTHER_CELLS = {
    "clipped": ({"cell_clip": 0.2}, {"clip": 0.2}),
    "normalized": ({"norm_scales": GAINS, "projection": PROJECTION}, {"gains": GAINS, "projection": PROJECTION}),
}


@pytest.mark.parametrize("steps", [5, "t"])
@pytest.mark.parametrize(("ours", "theirs"), OTHER_CELLS.values(), ids=OTHER_CELLS)
def test_other_cells_are_saved_as_a_scan(ours, theirs, steps, tmp_path):
    contents, x = checked_bytes(from_builder(steps, tmp_path, **ours)), noise(1, 5, FEATURES)
    assert operators(contents)["Scan"] == 1
    assert_close(open_runner(contents)({"x": x})["y"], expected(x, **theirs))
    reloaded = dunnock.load(contents)
    assert_close(answer(reloaded, x), expected(x, **theirs))
    assert layers_in(reloaded) == 1
