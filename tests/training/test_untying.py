"""Weights that an exporter stored once because they were equal train apart, and tied ones together."""

import numpy as np
import pytest
from onnx import helper

import dunnock
from dunnock import train
from dunnock.train.checkpoints import FROZEN, Checkpoint, migrated
from dunnock.train.digests import checksum_without
from tests.quantizer.models import model_bytes, normal

X = normal(0, 8, 4)
LABELS = np.arange(8) % 4
ONES = np.ones(4, np.float32)
ZEROS = np.zeros(4, np.float32)


def chain(layers, weights, identities=()):
    """Each layer is (its path, its operator, its weights), and is named as PyTorch's trace names it."""
    nodes = [helper.make_node("Identity", [source], [alias]) for alias, source in identities]
    source = "x"
    for path, operator, names in layers:
        nodes.append(helper.make_node(operator, [source, *names.split()], [path], name=f"/{path}/{operator}"))
        source = f"{path} out"
        nodes.append(helper.make_node("Tanh", [path], [source]))
    nodes.append(helper.make_node("Identity", [source], ["y"]))
    return dunnock.load(model_bytes(nodes, {"x": ("n", 4)}, "y", weights))


def trained(model, **options):
    trainer = train.Trainer(model, optimizer=train.SGD(learning_rate=0.5), backends=["reference"], **options)
    for _ in range(3):
        trainer.step({"x": X}, LABELS)
    return trainer.model


def test_a_new_models_gains_biases_and_statistics_train_as_if_stored_apart(tmp_path):
    def norms(first, second, weights):
        return chain([("a", "BatchNormalization", first), ("b", "LayerNormalization", second)], weights)

    merged = norms("a.weight a.bias a.bias a.weight", "a.weight a.bias", {"a.weight": ONES, "a.bias": ZEROS})
    weights = dict.fromkeys(["a.weight", "a.running_var", "b.weight"], ONES)
    weights |= dict.fromkeys(["a.bias", "a.running_mean", "b.bias"], ZEROS)
    apart = trained(norms("a.weight a.bias a.running_mean a.running_var", "b.weight b.bias", weights))
    trained(merged).save(tmp_path / "saved.onnx")
    saved = dunnock.load(tmp_path / "saved.onnx")
    for name in weights:
        np.testing.assert_allclose(saved.weights[name], apart.weights[name], rtol=1e-5, err_msg=name)
    np.testing.assert_allclose(saved.weights["a.running_mean"], X.mean(0) * (1 - 0.9**3), rtol=1e-4)
    assert np.array_equal(trained(merged, trainable=["b.*"]).weights["a.weight"], ONES)


def test_a_cloned_layer_trains_apart_under_the_name_that_the_file_has_for_it():
    layers = [("a", "MatMul", "a.kernel"), ("b", "MatMul", "b.kernel")]
    matrix = normal(1, 4, 4)
    merged = trained(chain(layers, {"a.kernel": matrix}, [("b.kernel", "a.kernel")]))
    apart = trained(chain(layers, {"a.kernel": matrix, "b.kernel": matrix}))
    for name in ("a.kernel", "b.kernel"):
        np.testing.assert_allclose(merged.weights[name], apart.weights[name], rtol=1e-5)


@pytest.mark.parametrize(
    ("second", "operator", "weight"),
    [("b", "MatMul", normal(1, 4, 4)), ("a_1", "LayerNormalization", ONES)],
    ids=["a tied matrix", "a layer called twice"],
)
def test_tied_weights_stay_tied(second, operator, weight):
    model = chain([("a", operator, "a.weight"), (second, operator, "a.weight")], {"a.weight": weight})
    assert list(trained(model).weights) == ["a.weight"]


def test_what_version_1_trained_as_one_goes_on_from_those_values():
    weights = {"a": ONES, "b": ONES, "c": ZEROS, "d": ZEROS}
    stored = Checkpoint({"weight a": 2 * ONES, "mean a": 3 * ONES}, {FROZEN: checksum_without({"c": ZEROS}, ())}, {}, 1)
    now = migrated(stored, weights, {"a", "b"}, {"a", "b"}, {"b": "a", "d": "c"})
    assert {name: held[0] for name, held in now.tensors.items()} == {
        "weight a": 2,
        "weight b": 2,
        "mean a": 3,
        "mean b": 3,
    }
    assert now.settings[FROZEN] == checksum_without(weights, {"a", "b"})
