"""INI and weight files as people make them, and `dunnock train` on those."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dunnock
from dunnock import DunnockError
from tests.nntrainer.files import SMALL_INI, samples, write_layers, write_small
from tests.test_cli import invoke, report_of
from tests.tflite_import.files import Operator, Tensor, around, fed, write

X = samples()[:4, :5].reshape(4, 1, 1, 5)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_small(tmp_path)


def answer(path, weights="random"):
    return dunnock.load(path, weights=weights).compile().run({"in": X})["out"]


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.upper(),
        lambda text: text.replace("\n", "  ; größe\n\t"),
        lambda text: text.replace("tanh", '"tanh"#squash').replace("1:1:5", "1 : 1 : \\\n 5"),
        lambda text: text.replace("unit = 6", "unit = 9") + "[Hidden]\nUnit=6",
    ],
    ids=["windows", "capitals", "comments", "quotes", "repeats"],
)
def test_a_file_as_typed_gives_the_clean_one_s_answer(retyped):
    Path("typed.ini").write_bytes(retyped(SMALL_INI).encode())
    np.testing.assert_array_equal(answer("typed.ini"), answer("model.ini"))


def test_random_weights_must_be_asked_for():
    model = dunnock.load("model.ini")
    for job in (lambda: model.compile().run({"in": X}), lambda: model.with_outputs(["hidden"]).save("part.onnx")):
        with pytest.raises(DunnockError, match="was given no weights"):
            job()
    assert not Path("part.onnx").exists()


def test_other_batches_run():
    model = dunnock.load("model.ini", weights="random")
    assert (model.inputs[0].shape, model.outputs[0].shape) == ((4, 1, 1, 5), (4, 1, 1, 3))
    assert model.compile().run({"in": X[:1]})["out"].shape == (1, 1, 1, 3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("unit = 6", "unit = 6abc", "unit is '6abc'"),
        ("unit = 6", "units = 6", "no key 'units'.*\n.*'unit'"),
        ("unit = 6", "unit =", "no value"),
        ("unit = 6", "unit 6", "line 20"),
        ("unit = 6", "unit = 6\ninput_layers = out", "read their own results"),
        ("unit = 6", "unit = 2000000000\nlora_rank = 2000000000", "this machine has"),
        ("softmax", "relu", "sigmoid or a softmax"),
        ("[in]", "[LearningRateScheduler]\ntype = wavy\n[in]", "no type 'wavy'"),
        ("[out]", "[loop]\nbackbone = model.ini\n[out]", "already part of the model"),
    ],
)
def test_a_fault_is_named(old, new, message):
    Path("model.ini").write_text(SMALL_INI.replace(old, new))
    with pytest.raises(DunnockError, match=message):
        dunnock.load("model.ini")


def test_the_faults_of_all_sections_come_at_once():
    Path("model.ini").write_text(SMALL_INI.replace("unit =", "size =").replace("adam", "eve"))
    with pytest.raises(DunnockError) as caught:
        dunnock.load("model.ini")
    assert [problem.node for problem in caught.value.problems] == ["optimizer", "hidden", "out"]


@pytest.mark.parametrize("count", [50, 52, 500])
def test_a_weight_file_of_another_size_is_refused(count):
    np.zeros(count, "<f4").tofile("m.bin")
    with pytest.raises(DunnockError, match=f"has {4 * count:,} bytes, but the model's weights take 204"):
        dunnock.load("model.ini", weights="m.bin")


def test_an_ini_backbone_is_spliced_in_and_can_be_frozen():
    before, hidden, after = re.split(r"(?=\[hidden\]|\[out\])", SMALL_INI)
    Path("parts").mkdir()
    Path("parts/body.ini").write_text(hidden)
    Path("outer.ini").write_text(f"{before}[body]\nbackbone = parts/body.ini\ntrainable = false\n{after}")
    np.testing.assert_array_equal(answer("outer.ini"), answer("model.ini"))
    report_of("train outer.ini")
    first, last = dunnock.load("outer.ini").weights, dunnock.load("outer.ini", weights="outer.bin").weights
    assert [name for name in first if not np.array_equal(first[name], last[name])] == ["out:weight", "out:bias"]


def test_another_layout_is_refused():
    Path("model.ini").write_text(SMALL_INI.replace("[Model]", "[Model]\ntensor_format = NHWC"))
    with pytest.raises(DunnockError, match="other layouts are not supported"):
        dunnock.load("model.ini")


def test_a_run_that_resumes_replaces_its_best_file_only_with_a_better_one():
    keys = "[Model]\ncontinue_train = true\nsave_best_path = best.bin"
    Path("model.ini").write_text(SMALL_INI.replace("[Model]", keys))
    report_of("train model.ini --epochs 1 --validation train.dat")
    early = Path("best.bin").read_bytes()
    report_of("train model.ini --epochs 20 --validation train.dat")
    best = Path("best.bin").read_bytes()
    assert best != early
    wrong = samples()
    wrong[:, 5:] = np.roll(wrong[:, 5:], 1, axis=1)
    wrong.tofile("wrong.dat")
    report_of("train model.ini wrong.dat --epochs 22 --validation train.dat")
    assert Path("best.bin").read_bytes() == best


def test_a_tflite_backbone_is_one_frozen_layer():
    tanh = Operator("TANH", [fed(np.zeros((1, 2, 3, 4), np.float32))], [Tensor([1, 2, 3, 4])])
    Path("body.tflite").write_bytes(write(around(tanh)))
    model = dunnock.load(write_layers(Path("m.ini"), [(2, 3, 4)], "backbone_tflite|model_path=body.tflite"))
    x = np.random.default_rng(0).standard_normal((2, 2, 3, 4)).astype(np.float32)
    np.testing.assert_allclose(model.compile().run({"x0": x})["layer0"], np.tanh(x), atol=1e-6)


def test_the_command_trains_and_the_others_take_its_weights():
    printed = invoke("train model.ini --epochs 30 --validation train.dat --plot curves.png").stdout
    assert re.search(r"hidden +fully_connected +4:1:1:6 +in", printed)
    assert re.search(r"#30/30 - Training Loss: 0.0\d+ >> \[ Accuracy: 100% - Validation Loss : 0.0\d+ \]", printed)
    assert Image.open("curves.png").width > 500
    np.save("x.npy", X)
    report_of("run model.ini x.npy --weights model.bin -o out.npz")
    assert np.load("out.npz")["out"].argmax(3).ravel().tolist() == samples()[:4, 5:].argmax(1).tolist()


def test_a_model_whose_layers_are_all_frozen_is_refused():
    Path("model.ini").write_text(
        SMALL_INI.replace("type = fully_connected", "trainable = false\ntype = fully_connected")
    )
    assert "no layer with weights that train" in invoke("train model.ini", status=1).stderr
    assert not Path("model.bin").exists()


def test_a_continued_run_ends_where_an_unbroken_one_does():
    Path("model.ini").write_text(SMALL_INI.replace("epochs = 3", "continue_train = true"))
    report_of("train model.ini --epochs 4 -o whole.bin")
    report_of("train model.ini --epochs 2")
    assert [epoch["number"] for epoch in report_of("train model.ini --epochs 4")["epochs"]] == [3, 4]
    assert Path("model.bin").read_bytes() == Path("whole.bin").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "'model.bin' exists"),
        ("-o m.bin --optimizer sgd", "--optimizer cannot go with it"),
        ("-o m.onnx", "takes a .bin"),
        ("-o m.bin --batch-size 17", "no full batch of 17"),
        ("model.bin -o m.bin", "no whole number of samples of 32"),
        ("model.bin -o model.bin", "would write over"),
        ("wrong.dat -o m.bin", "out of range"),
        ("nan.dat -o model.bin", "turned nan"),
    ],
)
def test_the_command_refuses_and_loses_nothing(arguments, message):
    Path("model.bin").write_bytes(b"precious")
    (samples() * 2).tofile("wrong.dat")
    (samples() * np.float32([np.nan, *[1] * 7])).tofile("nan.dat")
    result = invoke(f"train model.ini {arguments}", status=1)
    assert Path("model.bin").read_bytes() == b"precious"
    assert message in result.stderr.replace(str(Path.cwd()) + "/", "")
