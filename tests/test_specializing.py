"""`Model.specialize` and `Model.with_state`, with their options, on models of each source."""

import json
import pickle

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import dunnock
from benchmarks.changing import SILERO, stream_silero
from dunnock import train
from dunnock.cli.app import app
from tests.export.tools import run_program
from tests.onnx_import.models import from_text, load, run_oracle, weights
from tests.tflite_import.files import Operator, Subgraph, Tensor, write

W = weights(16, 16) / 4
STEPS = [weights(2, 16) * gain for gain in (1, -0.5, 0.25)]
GAIN = 0.5
FIXED = {"shapes": {"x": (2, 16)}, "values": {"gain": GAIN}}
OPTIONS = ["--shape", "x=2,16", "--value", f"gain={GAIN}", "--state", "h=next"]


def with_w(text):
    file = from_text(text)
    file.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    return file


def cell_file():
    return with_w("""(float[n, 16] x, float[n, 16] h, float gain) => (float[n, 16] y, float[n, 16] next) {
        product = MatMul(x, w) kept = Mul(h, gain) next = Add(product, kept) y = Tanh(next)
    }""")


def open_file():
    """The cell again, with an axis that is an input's value."""
    return with_w("""(float[n, 16] x, float[n, 16] h, float gain, int64[1] axis)
        => (float[n, 16] y, float[n, 16] next) {
        product = MatMul(x, w) wide = Unsqueeze(product, axis) narrow = Squeeze(wide, axis)
        kept = Mul(h, gain) next = Add(narrow, kept) y = Tanh(next)
    }""")


def built_cell():
    g = dunnock.GraphBuilder()
    x, h = g.input("x", np.float32, ["n", 16]), g.input("h", np.float32, ["n", 16])
    following = g.add(g.matmul(x, g.constant(W, name="w")), g.multiply(h, g.input("gain", np.float32, [])))
    return g.build({"y": g.tanh(following), "next": following})


def tflite_cell():
    names = ("x", "h", "product", "kept", "next", "y")
    x, h, product, kept, following, y = (Tensor((2, 16), name=name) for name in names)
    gain, w = Tensor((), name="gain"), Tensor((16, 16), data=W.T.copy(), name="w")
    operators = [
        Operator("FULLY_CONNECTED", [x, w], [product]),
        Operator("MUL", [h, gain], [kept]),
        Operator("ADD", [product, kept], [following]),
        Operator("TANH", [following], [y]),
    ]
    return dunnock.load(write(Subgraph([x, h, gain], operators, [y, following])))


def quantized_cell():
    batches = [{"x": x, "h": x, "gain": np.float32(GAIN)} for x in STEPS]
    small = dunnock.quantize(load(cell_file()), batches, measure_speed=False)
    assert any(weight.dtype == np.int8 for weight in small.weights.values())
    return small


SOURCES = {
    "onnx": lambda: load(cell_file()),
    "open": lambda: load(open_file()).specialize(values={"axis": 0}),
    "builder": built_cell,
    "tflite": tflite_cell,
    "changed": lambda: train.with_weights(load(cell_file()), {"w": W}),
    "quantised": quantized_cell,
}


def expected_outputs():
    h = 0
    return [np.tanh(h := x @ W + GAIN * h) for x in STEPS]


def assert_streams(model, tolerance=1e-5):
    session = model.compile(backends=["reference"])
    for _ in range(2):
        np.testing.assert_allclose([session.run({"x": x})["y"] for x in STEPS], expected_outputs(), atol=tolerance)
        session.reset()


@pytest.mark.parametrize("source", SOURCES)
def test_in_either_order_and_through_a_file(source, tmp_path):
    model, state = SOURCES[source](), {"h": "next"}
    together = model.specialize(**FIXED).with_state(state)
    apart = model.specialize(shapes={"h": (2, 16)}).with_state(state).specialize(values={"gain": GAIN})
    apart.save(tmp_path / "cell.onnx")
    for fixed in (together, pickle.loads(pickle.dumps(apart)), dunnock.load(tmp_path / "cell.onnx")):
        assert [(info.name, info.shape) for info in (*fixed.inputs, *fixed.outputs)] == [("x", (2, 16)), ("y", (2, 16))]
        assert_streams(fixed, 0.1 if source == "quantised" else 1e-5)
    assert "gain" not in together.weights
    assert together.tensor_names == apart.tensor_names
    assert [info.name for info in model.inputs] == ["x", "h", "gain"]


def test_an_open_graph_keeps_its_state_and_values_in_a_file(tmp_path):
    model = load(open_file()).specialize(**FIXED).with_state({"h": "next"})
    model.save(tmp_path / "open.onnx")
    feed = {"x": STEPS[0], "axis": np.int64([1])}
    np.testing.assert_allclose(run_oracle(onnx.load(tmp_path / "open.onnx"), feed)[0], expected_outputs()[0], atol=1e-5)
    session = dunnock.load(tmp_path / "open.onnx").compile(backends=["reference"])
    np.testing.assert_allclose([session.run(feed | {"x": x})["y"] for x in STEPS], expected_outputs(), atol=1e-5)


def test_training_leaves_a_fixed_value_alone():
    model = load(cell_file()).specialize(shapes={"x": (1, 16)}, values={"gain": GAIN}).with_state({"h": "next"})
    trainer = train.Trainer(model, loss="mse", batch_size=2, optimizer=train.SGD(learning_rate=1))
    trainer.step({"x": STEPS[0]}, np.zeros((2, 16), np.float32))
    w = trainer.model.weights["w"]
    assert list(trainer.model.weights) == ["w"] and not np.allclose(w, W)
    session, x = trainer.model.compile(backends=["reference"]), STEPS[1][:1]
    session.run({"x": x})
    np.testing.assert_allclose(session.run({"x": x})["y"], np.tanh((1 + GAIN) * x @ w), atol=1e-5)


def test_an_ini_model_takes_another_batch(tmp_path):
    layers = "[in]\ntype = input\ninput_shape = 1:1:4\n[out]\ntype = fully_connected\nunit = 3\n"
    (tmp_path / "m.ini").write_text(f"[model]\ntype = NeuralNetwork\nbatch_size = 2\n{layers}")
    model = dunnock.load(tmp_path / "m.ini", weights="random")
    name, x = model.inputs[0].name, weights(5, 1, 1, 4)
    fixed = model.specialize(values={name: x})
    assert (fixed.inputs, fixed.outputs[0].shape) == ((), (5, 1, 1, 3))
    weight, bias = model.weights.values()
    (result,) = fixed.compile(backends=["reference"]).run({}).values()
    np.testing.assert_allclose(result, x @ weight.reshape(4, 3) + bias.ravel(), atol=1e-5)


def test_a_cut_takes_sizes_that_the_nodes_behind_it_would_not():
    file = from_text("(float[n] x) => (float[2, 2] y) <int64[2] s = {2, 2}> { minus = Neg(x) y = Reshape(minus, s) }")
    with pytest.raises(dunnock.DunnockError, match="Reshape 'y'"):
        train.with_weights(load(file), {}).specialize(shapes={"x": (3,)})
    cut = load(file).with_outputs(["minus"]).specialize(values={"x": [1, 2, 3]})
    assert cut.compile().run({})["minus"].tolist() == [-1, -2, -3]


def test_large_integers_stay_exact():
    model = load(from_text("(uint64[2] x) => (uint64[2] y) { y = Identity(x) }"))
    assert model.specialize(values={"x": [2**63 + 1, 1]}).compile().run({})["y"].tolist() == [2**63 + 1, 1]


def deciding_file():
    """A branch, a size with no bound, and one with a bound. All are in the ordinary graph."""
    return with_w("""(float[n, 16] x, bool c, int64 count) => (float[n, 16] y, int64[k] steps, int64[2, j] places)
        <int64 zero = {0}, int64 one = {1}> {
        y = If(c) <then_branch = a () => (float[n, 16] r) { r = MatMul(x, w) },
                   else_branch = b () => (float[n, 16] s) { s = Relu(x) }>
        steps = Range(zero, count, one)
        places = NonZero(y)
    }""")


@pytest.mark.parametrize("choice", [True, False])
@pytest.mark.parametrize("change", [lambda model: model, lambda model: train.with_weights(model, {})])
def test_values_settle_branches_and_sizes(change, choice):
    model = change(load(deciding_file())).specialize(shapes={"x": (2, 16)}, values={"c": choice, "count": 3})
    assert [info.shape for info in model.outputs[:2]] == [(2, 16), (3,)]
    assert ("w" in model.weights) == choice
    session = model.compile(backends=["reference"])
    assert session.memory.total
    expected = run_oracle(deciding_file(), {"x": STEPS[0], "c": np.array(choice), "count": np.array(3)})
    for found, wanted in zip(session.run({"x": STEPS[0]}).values(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


def test_inspecting_branches_and_sizes(tmp_path):
    onnx.save(deciding_file(), path := tmp_path / "deciding.onnx")
    report = command("inspect", path, "--shape", "x=2,16")
    assert (report["flops"], report["memory"]) == (None, None)
    table = CliRunner().invoke(app, ["inspect", str(path), "--shape", "x=2,16"]).stdout
    assert "Range 'steps'" in table and "--value count=" in table
    assert "places" in report["outputs"][2]["shape"][1]
    both, dearer = (
        command("inspect", path, "--shape", "x=2,16", "--value", "count=3", *more)
        for more in ([], ["--value", "c=true"])
    )
    assert both["flops"] == dearer["flops"] >= 2 * 2 * 16 * 16 and both["memory"]["total"]


def test_open_ranks_and_optionals(tmp_path):
    model = load(
        from_text("""(float[] x, optional(float[2]) bias) => (float[] y) {
            has = OptionalHasElement(bias)
            y = If(has) <then_branch = a () => (float[] r) { b = OptionalGetElement(bias) r = Add(x, b) },
                         else_branch = b () => (float[] s) { s = Neg(x) }>
        }""")
    )
    with pytest.raises(dunnock.DunnockError, match="the value of 'bias' and the shape of 'x'"):
        dunnock.export_c(model, tmp_path)
    x = weights(3, 2)
    for bias, expected in ((None, -x), ([1, 2], x + np.float32([1, 2]))):
        session = model.specialize(shapes={"x": (3, 2)}, values={"bias": bias}).compile(backends=["reference"])
        assert session.memory.total >= 0
        np.testing.assert_array_equal(session.run({"x": x})["y"], expected)


@pytest.mark.parametrize("work", ["memory", "export", "quantize", "train"])
def test_an_open_graph_names_the_node_and_the_input(work, tmp_path):
    model = load(open_file())
    works = {
        "memory": lambda: model.compile().memory,
        "export": lambda: dunnock.export_c(model, tmp_path),
        "quantize": lambda: dunnock.quantize(model, []),
        "train": lambda: train.Trainer(model),
    }
    with pytest.raises(dunnock.DunnockError, match=r"value of 'axis'.*\n.*specialize\(values.*--value axis=") as caught:
        works[work]()
    assert [(problem.operator, problem.node) for problem in caught.value.problems] == [("Unsqueeze", "wide")]


def test_a_cut_is_judged_by_what_is_left(tmp_path):
    cut = load(open_file()).with_outputs(["product"])
    session = cut.compile(backends=["reference"], shapes={"x": (2, 16)})
    assert session.memory.weights == W.nbytes and cut.outputs[0].shape == ("n", 16)
    load(open_file()).with_outputs(["kept"]).save(tmp_path / "kept.onnx")
    assert not onnx.load(tmp_path / "kept.onnx").graph.initializer
    feed = {"x": STEPS[0], "h": STEPS[0], "gain": np.float32(1), "axis": np.int64([1])}
    wide = cut.with_outputs(["product"]), load(open_file()).with_outputs(["wide"])
    assert [y.shape for model in wide for y in model.compile().run(feed).values()] == [(2, 16), (2, 1, 16)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"values": {"gian": 1}}, "no input 'gian'"),
        ({"shapes": {"w": (16, 16)}}, "no input 'w'"),
        ({"values": [1]}, "must be a dict"),
        ({"values": {"gain": "1"}}, "is float32, and cannot hold '1'"),
        ({"values": {"gain": None}}, "cannot hold None"),
        ({"values": {"gain": 1e39}}, r"cannot hold 1e\+39"),
        ({"values": {"gain": [1, 2]}}, r"must have the shape \[\]"),
        ({"values": {"axis": 0.5}}, "whole number"),
        ({"values": {"axis": float("nan")}}, "whole number"),
        ({"values": {"axis": 2**63}}, "whole number"),
        ({"values": {"axis": 7}}, "Unsqueeze 'wide'"),
        ({"values": {"x": [[1], [1, 2]]}}, "different lengths"),
        ({"shapes": {"x": (2, 15)}}, "make axis 1 of size 16"),
        ({"shapes": {"x": (-1, 16)}}, "keep 'n' from 0"),
        ({"shapes": {"x": 2}}, "tuples of integers"),
        ({"shapes": {"x": (2, 16)}, "values": {"h": weights(3, 16)}}, "same size everywhere"),
        ({"shapes": {"x": (2, 16)}, "values": {"x": weights(3, 16)}}, "but its value has"),
    ],
)
def test_bad_shapes_and_values(arguments, message):
    with pytest.raises(dunnock.DunnockError, match=message):
        load(open_file()).specialize(**arguments)


@pytest.mark.parametrize("make", [lambda: load(open_file()), built_cell])
def test_bad_states(make):
    with pytest.raises(dunnock.DunnockError, match=r"(?s)needs a fixed shape.*--shape h="):
        make().with_state({"h": "next"})
    model = make().specialize(shapes={"x": (2, 16)})
    for pairs, message in [
        ({"hh": "next"}, "no input 'hh'"),
        ({"h": "nxt"}, "no output 'nxt'"),
        ({"gain": "next"}, r"'gain' is float32\[\], but its output 'next' is float32\["),
        ({"h": "next", "x": "next"}, "two states"),
        ({"h": "next", "x": "y"}, "every output"),
        ("h", "must be a dict"),
    ]:
        with pytest.raises(dunnock.DunnockError, match=message):
            model.with_state(pairs)
    with pytest.raises(dunnock.DunnockError, match="is a state"):
        model.with_state({"h": "next"}).specialize(values={"h": STEPS[0]})


def test_a_state_is_not_reshaped_to_fit():
    file = from_text("(float[2, 3] h, float[n, m] x) => (float[2, 3] y, float[n, m] next) { y = Neg(h) next = Neg(x) }")
    model = load(file).with_state({"h": "next"})
    for wrong in (lambda: model.compile().run({"x": weights(3, 2)}), lambda: model.specialize(shapes={"x": (3, 2)})):
        with pytest.raises(dunnock.DunnockError, match="state 'h'"):
            wrong()


def test_a_quantised_state_starts_at_a_real_zero():
    g, scale = dunnock.GraphBuilder(), dunnock.Quantization(scale=0.5, zero_point=10)
    real = g.dequantize(g.input("h", np.uint8, [2], quantization=scale))
    other = dunnock.Quantization(scale=1.0, zero_point=10)
    model = g.build(
        {"y": real, "next": g.quantize(g.add(real, 1), np.uint8, scale), "odd": g.quantize(real, np.uint8, other)}
    )
    session = model.with_state({"h": "next"}).compile(backends=["reference"])
    assert [session.run({})["y"].tolist() for _ in range(2)] == [[0, 0], [1, 1]]
    with pytest.raises(dunnock.DunnockError, match="quantised differently"):
        model.with_state({"h": "odd"})


def command(*arguments):
    return json.loads(CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False).stdout)


def test_every_command_takes_the_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(open_file(), "open.onnx")
    np.save("x.npy", STEPS[0])
    np.save("axis.npy", np.int64([2]))
    options = [*OPTIONS, "--value", "axis=axis.npy"]
    command("run", "open.onnx", "x.npy", "-o", "y.npy", *options)
    np.testing.assert_allclose(np.load("y.npy"), expected_outputs()[0], atol=1e-5)
    command("run", "open.onnx", "x.npy", "-o", "y.npy", "--tensor", "product", *options)
    np.testing.assert_allclose(np.load("y.npy"), STEPS[0] @ W, atol=1e-5)
    assert "error" in command("run", "open.onnx", "x.npy", "-o", "axis.npy", *options)
    report = command("inspect", "open.onnx", *options)
    assert report["states"] == [{"name": "h", "dtype": "float32", "shape": [2, 16]}] and report["flops"] > 1024
    assert "is_staged" not in command("bench", "open.onnx", "--runs", 1, *options)
    assert command("profile", "open.onnx", "--seconds", 0, *options)["steps"]
    assert not command("check", "open.onnx", "--exporting")["ok"]
    assert command("check", "open.onnx", "--exporting", "--quantizing", *options)["ok"]
    assert command("export", "open.onnx", "-o", "out", *options)["arena_bytes"]
    command("quantize", "open.onnx", "x.npy", "-o", "small.onnx", "--no-measure-speed", *options)
    assert_streams(dunnock.load("small.onnx"), 0.3)
    assert command("verify", "open.onnx", "x.npy", "--against", "small.onnx", *options)["ok"]
    np.savez("data.npz", x=STEPS[0], labels=np.int64([3, 5]))
    one_sample = ["--shape", "x=1,16", *options[2:]]
    command("train", "open.onnx", "data.npz", "-o", "tuned.onnx", "--batch-size", 2, "--epochs", 1, *one_sample)
    assert [info.name for info in dunnock.load("tuned.onnx").inputs] == ["x"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--value", "gain"], "equals sign"),
        (["--value", "gain=loud"], "--value takes numbers"),
        (["--value", "gain=1", "--value", "gain=2"], "given twice"),
        (["--value", "axis=1.5"], "whole number"),
        (["--value", "axis=1,2"], "must have the shape"),
        (["--state", "h=next"], "--shape h="),
    ],
)
def test_bad_options(options, message, tmp_path):
    onnx.save(open_file(), tmp_path / "open.onnx")
    assert message in command("inspect", tmp_path / "open.onnx", *options)["error"]


STREAMING_PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "silero_vad.h"
int main(void) {
    float chunk[SILERO_VAD_INPUT_0_COUNT], speech;
    void *arena = aligned_alloc(SILERO_VAD_ARENA_ALIGNMENT, SILERO_VAD_ARENA_BYTES);
    silero_vad_start(arena);
    while (fread(chunk, sizeof chunk, 1, stdin))
        if (silero_vad_run(arena, chunk, &speech) || !fwrite(&speech, sizeof speech, 1, stdout)) return 1;
    return 0;
}
"""


@pytest.mark.slow
@pytest.mark.skipif(not SILERO.is_file(), reason="../shared/data/models is absent")
def test_silero_streams_in_a_known_memory_and_from_c(tmp_path):
    file, chunks = onnx.load(SILERO), []

    def oracle(inputs):
        chunks.append(inputs["input"])
        return dict(zip(["output", "stateN"], run_oracle(file, inputs)))

    expected = np.ravel([outputs["output"] for outputs in stream_silero(oracle, "yes_1000ms.wav")])
    assert expected.min() < 0.1 and expected.max() > 0.9
    vad = dunnock.load(SILERO).specialize(shapes={"input": (1, 576), "state": (2, 1, 128)}, values={"sr": 16000})
    vad = vad.with_state({"state": "stateN"})
    vad.save(tmp_path / "saved.onnx")
    assert (tmp_path / "saved.onnx").stat().st_size < 0.7 * SILERO.stat().st_size  # Without the 8 kHz network.
    for model in (vad, dunnock.load(tmp_path / "saved.onnx")):
        session = model.compile(backends=["cpu"])
        memory = session.memory
        np.testing.assert_allclose([session.run({"input": x})["output"].item() for x in chunks], expected, atol=1e-4)
        assert session.memory == memory and memory.total < 1_500_000

    shapes = ["--shape", "input=1,576", "--shape", "state=2,1,128"]
    made = command("export", SILERO, *shapes, "--value", "sr=16000", "--state", "state=stateN", "-o", tmp_path)
    (tmp_path / "stream.c").write_text(STREAMING_PROGRAM)
    done = run_program("host", [tmp_path / "stream.c", made["object_file"]], np.concatenate(chunks).tobytes())
    np.testing.assert_allclose(np.frombuffer(done.stdout, np.float32), expected, atol=1e-4, strict=True)
