"""What trains by default, and the names that choose it."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper

import dunnock
from dunnock import DunnockError, train
from tests.nntrainer.files import write_layers
from tests.quantizer.models import model_bytes, node, normal
from tests.training.models import with_constants

STORED = Path(__file__).with_name("stored")
PYTORCH = json.loads((STORED / "pytorch.json").read_text())
EXPORTERS = pytest.mark.parametrize("exporter", ["traced", "dynamo"])


def exported(exporter):
    return dunnock.load(STORED / f"{exporter}.onnx")


@EXPORTERS
def test_just_the_parameters_of_pytorch_train_and_follow_its_losses(exporter):
    model = exported(exporter)
    trainer = train.Trainer(model, optimizer=train.SGD(learning_rate=0.05), batch_size=4)
    assert sorted(model.weights[name].size for name in trainer.trainable) == sorted(PYTORCH["parameters"].values())
    losses = [trainer.step({"x": np.float32(PYTORCH["x"])}, PYTORCH["labels"]) for _ in PYTORCH["losses"]]
    assert losses == pytest.approx(PYTORCH["losses"], rel=1e-4)


@EXPORTERS
@pytest.mark.parametrize("is_saved", [False, True], ids=["as exported", "trained and saved"])
def test_a_pattern_finds_what_the_exporter_renamed(exporter, is_saved, tmp_path):
    model = exported(exporter)
    if is_saved:
        train.with_weights(model, {"fc.bias": normal(0, 3)}).save(tmp_path / "saved.onnx")
        model = dunnock.load(tmp_path / "saved.onnx")
    layers = ("fc.", "blocks.0.key.", "blocks.0.mlp.")
    trainer = train.Trainer(model, trainable=[f"{layer}*" for layer in layers], backends=["reference"])
    assert set(trainer.trainable.values()) == {name for name in PYTORCH["parameters"] if name.startswith(layers)}
    adapters = train.LowRank(rank=2, weights=["*.query.*", "*.key.weight"])
    adapted = train.Trainer(model, adapters=adapters, backends=["reference"]).trainable
    assert sorted(adapted.values()) == ["blocks.0.key.weight", "blocks.0.query.weight"]


def test_the_files_own_names_keep_working_and_errors_offer_the_layers():
    model = with_constants()
    assert train.Trainer(model, trainable=["onnx::*"]).trainable == {"onnx::MatMul_7": "fc.weight"}
    with pytest.raises(DunnockError, match=r"nearest names are 'fc\.weight'"):
        train.Trainer(model, trainable=["fx.weight"])


def test_a_constant_trains_only_if_it_is_named_in_full():
    model = with_constants()
    assert "shift" not in train.Trainer(model, trainable=["*"]).trainable
    with pytest.raises(DunnockError, match="no parameters"):
        train.Trainer(model, trainable=["sh*"])
    trainer = train.Trainer(model, trainable=["shift"])
    trainer.step({"x": normal(0, 2, 4)}, [0, 1])
    assert not np.array_equal(trainer.model.weights["shift"], model.weights["shift"])


UPPER = np.triu(np.ones((8, 8), np.float32), 1)
WAVES = np.sin(np.arange(8)[:, None] / 10 ** np.linspace(0, 2, 8)).astype(np.float32)
VECTOR, TABLE = normal(3, 8), normal(4, 8, 8)
# The operator that reads the constant, its numbers, where it stands among two layers, and whether it trains.
ROLES = {
    "input mean": ("Sub", VECTOR, "before", False),
    "input offset": ("Add", VECTOR, "before", False),
    "input gain": ("Mul", VECTOR, "before", False),
    "input deviation": ("Div", VECTOR, "before", False),
    "mean image": ("Sub", TABLE, "before", False),
    "infinite mask": ("Add", np.where(UPPER, -np.inf, 0), "on a layer", False),
    "finite mask": ("Add", UPPER * -1e4, "on a layer", False),
    "window mask": ("Add", UPPER * -100, "between", False),
    "class mask": ("Add", UPPER[3] * -1e9, "on a layer", False),
    "mask of ones": ("Mul", UPPER, "between", False),
    "channel mask": ("Mul", UPPER[3], "between", False),
    "sinusoids": ("Add", WAVES, "on a layer", False),
    "rotary table": ("Mul", WAVES, "between", False),
    "grid": ("Add", np.indices((8, 8))[0] % 3 - 0.5, "between", False),
    "output deviation": ("Mul", VECTOR, "after", False),
    "priors": ("Add", TABLE, "after", False),
    "bias": ("Add", VECTOR, "on a layer", True),
    "bias of zeros": ("Add", np.zeros(8), "on a layer", True),
    "positional embedding": ("Add", TABLE, "between", True),
    "layer scale": ("Mul", np.full(8, 1e-3), "between", True),
    "slope": ("PRelu", np.full(8, 0.25), "between", True),
    "one slope for all channels": ("PRelu", [0.25], "between", True),
    "one factor": ("Mul", [0.25], "between", False),
}


@pytest.mark.parametrize("in_nodes", [False, True], ids=["initialisers", "Constant nodes"])
@pytest.mark.parametrize("role", ROLES)
def test_a_constant_is_judged_by_its_role_wherever_the_file_keeps_it(role, in_nodes):
    operator, values, place, trains = ROLES[role]
    steps = [("MatMul", "u"), ("Tanh", ""), ("MatMul", "v"), ("Sigmoid", "")]
    steps.insert({"before": 0, "on a layer": 1, "between": 2, "after": 4}[place], (operator, "c"))
    names = ["x", "t1", "t2", "t3", "t4", "y"]
    nodes = [node(kind, f"{source} {weight}", name) for (kind, weight), source, name in zip(steps, names, names[1:])]
    weights = {"u": normal(0, 8, 8), "v": normal(1, 8, 8), "c": np.float32(values)}
    if in_nodes:
        nodes[:0] = [
            helper.make_node("Constant", [], [n], value=numpy_helper.from_array(a)) for n, a in weights.items()
        ]
    model = dunnock.load(model_bytes(nodes, {"x": ("n", 8, 8)}, "y", {} if in_nodes else weights))
    trainer = train.Trainer(model, loss="mse", backends=["reference"])
    assert set(trainer.trainable) == ({"u", "v", "c"} if trains else {"u", "v"})


def test_a_model_with_no_layer_trains_its_gain_and_offset():
    nodes = [node("Mul", "x m", "scaled"), node("Add", "scaled c", "y")]
    model = dunnock.load(model_bytes(nodes, {"x": ("n", 8)}, "y", {"m": normal(0, 8), "c": normal(1, 8)}))
    assert set(train.Trainer(model, loss="mse").trainable) == {"m", "c"}


def test_a_class_token_of_zeros_trains_and_a_detectors_bins_do_not():
    nodes = [
        node("MatMul", "x u", "tokens"),
        node("Concat", "class_token tokens", "joined", axis=1),
        node("Softmax", "joined", "shares"),
        node("MatMul", "shares dfl.weight", "y"),
    ]
    weights = {"u": TABLE, "class_token": np.zeros((1, 1, 8)), "dfl.weight": np.arange(8).reshape(8, 1)}
    model = dunnock.load(model_bytes(nodes, {"x": (1, 2, 8)}, "y", {n: np.float32(a) for n, a in weights.items()}))
    assert set(train.Trainer(model, loss="mse", backends=["reference"]).trainable) == {"u", "class_token"}


def test_a_layer_that_an_ini_freezes_trains_only_if_a_pattern_asks(tmp_path):
    layers = ("fully_connected|unit=4|trainable=false", "fully_connected|unit=3")
    model = dunnock.load(write_layers(tmp_path / "model.ini", [(1, 1, 4)], *layers))

    def layers_trained(**options):
        return {name.partition(":")[0] for name in train.Trainer(model, backends=["reference"], **options).trainable}

    assert layers_trained() == {"layer1"}
    assert layers_trained(trainable=["layer0:*"]) == {"layer0"}
    assert layers_trained(adapters=train.LowRank(rank=2)) == {"layer0", "layer1"}
