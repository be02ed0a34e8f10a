"""Against what NNTrainer itself computed."""

import re
import shutil

import numpy as np
import onnxruntime
import pytest

import dunnock
from dunnock.compat import ml_train
from tests.nntrainer.files import DATA, needs_data, recorded, write_layers
from tests.nntrainer.gradients import Differentiated

pytestmark = needs_data

RUNS = ["mlp_sgd_mse", "conv_bn_adam", "branches_clip_frozen", "embed_lstm_gru_adamw", "softmax_adam_old_style"]
ACCEPTED = {
    "tizen/model": ((2, 1, 1, 1280), (2, 1, 1, 10), 12_810),
    "logistic_regression": ((16, 1, 1, 2), (16, 1, 1, 1), 3),
    "mnist": ((32, 1, 28, 28), (32, 1, 1, 10), 3_898),
    "mnist_app": ((32, 1, 28, 28), (32, 1, 1, 10), 3_898),
    "mnist_inf": ((1, 1, 28, 28), (1, 1, 1, 10), 3_898),
    "product_ratings": ((1, 1, 1, 2), (1, 1, 1, 1), 5_629),
    "fc_dropout": ((1, 1, 1, 12), (1, 1, 1, 9), 4_905),
    "vgg16": ((128, 3, 32, 32), (128, 1, 1, 100), 14_872_740),
    "layers_linear": ((64, 1, 1, 150528), (64, 1, 1, 300), 45_158_700),
    "layers_conv": ((64, 3, 224, 224), (64, 3, 112, 112), 84),
    "layers_lstm": ((64, 1, 1, 150528), (64, 1, 1, 10), 6_021_600),
    "layers_model_a_linear": ((2048, 1, 1, 784), (2048, 1, 1, 100), 11_810_916),
    "layers_model_c_conv": ((64, 3, 224, 224), (64, 1, 1, 37632), 84),
}
REFUSED = {
    "resnet18_stale": "write 'multiout'",
    "bad_ancient_types": "inputlayer",
    "bad_custom_layer": "no type of layer",
    "bad_no_model_section": r"no \[Model\] section",
}


def sizes_of(model):
    return model.inputs[0].shape, model.outputs[0].shape, sum(array.size for array in model.weights.values())


@pytest.mark.parametrize("case", recorded("golden/index.json"), ids=lambda case: case["file"][7:-14])
@pytest.mark.sampled(4)
def test_a_layer_gives_its_golden_values(case, tmp_path):
    def tensors(role):
        return [
            np.fromfile(DATA / "golden" / case["file"], "<f4", np.prod(t["shape"]), offset=t["offset"]).reshape(
                t["shape"]
            )
            for t in case["tensors"]
            if t["role"] == role
        ]

    def check(ours, role):
        for found, expected in zip(ours, tensors(role), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5 * max(1, np.abs(expected).max()))

    text = "|".join([case["type"], *(f"{key}={value}" for key, value in case["properties"].items())])
    shapes = case["input_shapes"]
    path = write_layers(tmp_path / "m.ini", [shape[1:] for shape in shapes], text, batch=shapes[0][0])
    layer = Differentiated(path, training=case["training"])
    feed = {name: np.full(shape, 2, np.float32) for name, shape in layer.shapes.items()}
    feed |= dict(zip(layer.network.inputs, tensors("input"), strict=True))
    for (name, weight), first in zip(layer.weights.items(), tensors("initial_weight"), strict=True):
        assert weight.shape == first.shape
        weight.as_stored(feed[name])[...] = first
    for _ in range(5):
        found = layer.run(feed)
        feed |= {name[4:]: array for name, array in found.items() if name.startswith("new ")}
    check([array for name, array in found.items() if name.startswith("output ")], "output")
    check([weight.as_stored(feed[name]) for name, weight in layer.weights.items()], "final_weight")
    check([w.as_stored(found[f"gradient {n}"]) for n, w in layer.weights.items() if w.is_trained], "weight_gradient")
    if case["type"] != "embedding":
        check([found[f"gradient {name}"] for name in layer.network.inputs], "input_gradient")


@pytest.mark.parametrize("name", RUNS)
def test_a_recorded_run_is_reproduced(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(DATA / "runs" / name, tmp_path / name, copy_function=shutil.copyfile))
    (tmp_path / name).chmod(0o700)
    expected, model = recorded(f"runs/{name}/expected.json"), ml_train.model_construct_with_conf("model.ini")
    ml_train.model_compile(model)
    assert [node.name for node in model.learner.network.nodes] == expected["layer_order"]
    assert [list(info.shape) for info in ml_train.model_get_input_tensors_info(model)] == expected["input_dims"]
    ml_train.model_load(model, "initial.bin")
    ml_train.model_run(model, "save_path=ours.bin")
    words = [line.replace("%", "").split() for line in capsys.readouterr().out.splitlines()]
    for column, key in ((4, "train_loss"), (-2, "valid_loss"), (8, "valid_accuracy_percent")):
        np.testing.assert_allclose([float(line[column]) for line in words], expected[key], rtol=1e-5, atol=1e-4)
    count = expected["weight_bytes"] // 4
    np.testing.assert_allclose(np.fromfile("ours.bin", "<f4", count), np.fromfile("final.bin", "<f4", count), atol=1e-4)
    if (DATA / "runs" / name / "checkpoint.bin").exists():
        ours, theirs = np.fromfile("ours.bin", "<f4"), np.fromfile("checkpoint.bin", "<f4")
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
        assert ours[-2:].tobytes() == theirs[-2:].tobytes()

    trained = dunnock.load("model.ini", weights="final.bin")
    assert {n: list(a.shape) for n, a in trained.weights.items()} == {
        w["name"]: w["shape"] for w in expected["weights"]
    }
    rows = np.fromfile("valid.dat", "<f4").reshape(expected["valid_samples"], -1)[: trained.inputs[0].shape[0]]
    columns = np.split(rows, np.cumsum([np.prod(info.shape[1:]) for info in trained.inputs]), axis=1)
    (output,) = trained.compile().run({i.name: c.reshape(i.shape) for i, c in zip(trained.inputs, columns)}).values()
    np.testing.assert_allclose(output.reshape(len(rows), -1), expected["final_output_first_valid_batch"], atol=1e-5)


def test_the_pretrained_model_gives_the_recorded_probabilities(tmp_path):
    folder = DATA / "runs" / "mnist_pretrained"
    model = dunnock.load(DATA / "mnist.ini", weights=folder / "weights.bin")
    feed = {
        model.inputs[0].name: np.fromfile(folder / "samples.dat", "<f4").reshape(32, -1)[:, :784].reshape(32, 1, 28, 28)
    }
    model.save(tmp_path / "saved.onnx")
    (ours,) = model.compile(backends=["cpu"]).run(feed).values()
    for output in (ours, *onnxruntime.InferenceSession(tmp_path / "saved.onnx").run(None, feed)):
        np.testing.assert_allclose(
            output.reshape(32, 10), recorded(f"runs/{folder.name}/expected.json")["output"], atol=1e-5
        )


@pytest.mark.parametrize("name", ACCEPTED)
def test_an_accepted_file_has_its_stated_sizes(name):
    assert sizes_of(dunnock.load(DATA / f"{name}.ini")) == ACCEPTED[name]


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_file_is_refused(name):
    with pytest.raises(dunnock.DunnockError, match=REFUSED[name]):
        dunnock.load(DATA / f"{name}.ini")
    with pytest.raises(dunnock.DunnockError) as caught:
        ml_train.model_compile(ml_train.model_construct_with_conf(DATA / f"{name}.ini"))
    assert caught.value.code == -22


def test_the_stale_file_loads_once_its_remedy_is_followed(tmp_path):
    text = re.sub(r"(?im)^(type\s*=\s*)output", r"\1multiout", (DATA / "resnet18_stale.ini").read_text())
    (tmp_path / "m.ini").write_text(text)
    assert sizes_of(dunnock.load(tmp_path / "m.ini")) == ((128, 3, 32, 32), (128, 1, 1, 20), 12_558_986)


@pytest.mark.parametrize("name", ["mnist_inf", "fc_dropout"])
def test_a_file_for_inference_does_not_compile_for_training(name):
    model = ml_train.model_construct_with_conf(DATA / f"{name}.ini")
    with pytest.raises(dunnock.DunnockError, match="no optimizer") as caught:
        ml_train.model_compile(model)
    assert caught.value.code == -22


@pytest.mark.parametrize(
    ("query", "shape"),
    [(ml_train.model_get_input_tensors_info, (2, 1, 1, 1280)), (ml_train.model_get_output_tensors_info, (2, 1, 1, 10))],
    ids=["input", "output"],
)
@pytest.mark.parametrize("case", ["p", "n1", "n2", "n3"])
def test_tizen_conformance(query, shape, case):
    model = None if case == "n1" else ml_train.model_construct_with_conf(DATA / "tizen" / "model.ini")
    if case in ("p", "n3"):
        ml_train.model_compile(model)
    if case == "n3":
        ml_train.model_destroy(model)
    if case == "p":
        assert [(info.shape, info.dtype) for info in query(model)] == [(shape, np.float32)]
        return
    with pytest.raises(dunnock.DunnockError) as caught:
        query(model)
    assert caught.value.code == ml_train.Error.INVALID_PARAMETER == -22
