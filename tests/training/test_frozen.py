"""Frozen layers: quantised ones, their adapters, their one copy, and the features of a frozen front."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import dunnock
from dunnock import DunnockError, train
from dunnock.train.front import Front
from tests.quantizer.models import build, model_bytes, node, normal
from tests.tflite_saving.files import as_tflite
from tests.training.models import (
    assert_same_weights,
    convolutional,
    dense,
    in_onnx_runtime,
    pictures,
    points,
    samples,
)

DEPTH = 96
X, GAIN = normal(0, 5, DEPTH), normal(1, DEPTH) / 4 + 1
PLAIN = {"loss": "mse", "optimizer": train.SGD(learning_rate=1), "batch_size": 5}


def after_a_gain(nodes, weights):
    file = onnx.load_from_string(
        model_bytes([node("Mul", "x gain", "g"), *nodes], {"x": ("n", DEPTH)}, "y", {"gain": GAIN, **weights})
    )
    file.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return dunnock.load(file.SerializeToString())


def packed_layer(kind, columns=72):
    """A model whose one layer is quantised in that way, and the layer's real matrix."""
    rng = np.random.default_rng(2)
    if kind.startswith("blocks"):
        bits, block = map(int, kind.split()[1:])
        blocks = -(-DEPTH // block)
        levels, scales = (
            rng.integers(0, 2**bits, (columns, blocks, block), np.uint8),
            normal(3, columns, blocks) / 2**bits,
        )
        zeros = rng.uniform(0, 2**bits, (columns, blocks)).astype(np.float32)
        real = ((levels - zeros[..., None]) * scales[..., None]).reshape(columns, -1)[:, :DEPTH].T
        stored = levels[..., ::2] | levels[..., 1::2] << 4 if bits == 4 else levels
        layer = node(
            "MatMulNBits", "g w s z", "y", domain="com.microsoft", K=DEPTH, N=columns, bits=bits, block_size=block
        )
        return after_a_gain([layer], {"w": stored, "s": scales, "z": zeros}), real
    # Larger weights would saturate ONNX Runtime's AVX2 kernel.
    weights = {"w": rng.integers(-63, 64, (DEPTH, columns), np.int8), "s": abs(normal(3, columns)) / 256}
    weights |= {"step": np.float32(0.04), "middle": np.uint8(128)}
    real_weights = node("DequantizeLinear", "w s", "real", axis=1)
    nodes = {
        "weights": [real_weights, node("MatMul", "g real", "y")],
        "static": [
            node("QuantizeLinear", "g step middle", "q"),
            node("DequantizeLinear", "q step middle", "r"),
            real_weights,
            node("MatMul", "r real", "y"),
        ],
        "dynamic": [
            helper.make_node("DynamicQuantizeLinear", ["g"], ["q", "scale", "zero"]),
            node("MatMulInteger", "q w zero", "sums"),
            node("Cast", "sums", "wide", to=1),
            node("Mul", "scale s", "both"),
            node("Mul", "wide both", "y"),
        ],
    }[kind]
    return after_a_gain(nodes, weights), weights["w"] * weights["s"]


KINDS = ["blocks 4 32", "blocks 4 16", "blocks 4 64", "blocks 8 32", "weights", "static", "dynamic"]


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("kind", "columns"), [*((kind, 72) for kind in KINDS), ("blocks 4 32", 2100)])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_gradient_through_a_packed_layer_is_that_of_its_real_matrix(kind, columns, backend):
    (model, real), targets = packed_layer(kind, columns), normal(4, 5, columns)
    miss = model.compile(backends=["reference"]).run({"x": X})["y"] - targets
    trainer = train.Trainer(model, trainable=["gain"], backends=[backend], **PLAIN)
    assert trainer.step({"x": X}, targets) == pytest.approx(np.mean(miss**2), rel=1e-4)
    assert error(GAIN - trainer.model.weights["gain"], (2 * miss / miss.size @ real.T * X).sum(0)) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_a_packed_layer_is_held_once_and_packed(kind):
    model, _ = packed_layer(kind, 1024)
    held = train.Trainer(model, trainable=["gain"], **PLAIN).memory.weights
    assert held < 1.2 * sum(array.nbytes for array in model.weights.values())


def test_no_gradient_passes_a_value_that_rounding_clamped():
    model, _ = packed_layer("static")
    trainer = train.Trainer(model, trainable=["gain"], **PLAIN)
    trainer.step({"x": np.where(np.arange(DEPTH) < 10, np.float32(100), X)}, normal(4, 5, 72))
    np.testing.assert_array_equal(trainer.model.weights["gain"] == GAIN, np.arange(DEPTH) < 10)


@pytest.mark.parametrize("kind", KINDS)
def test_adapters_on_a_packed_layer_train_save_and_load(kind, tmp_path):
    (model, real), targets = packed_layer(kind), normal(4, 5, 72)
    exact = after_a_gain([node("MatMul", "g w", "y")], {"w": real.astype(np.float32)})
    options = PLAIN | {"adapters": train.LowRank(rank=4, alpha=8), "optimizer": train.SGD(learning_rate=0.05)}
    trainer, twin = (train.Trainer(each, **options) for each in (model, exact))
    losses, expected = ([each.step({"x": X}, targets) for _ in range(6)] for each in (trainer, twin))
    assert losses == pytest.approx(expected, rel=0.03 if kind in ("static", "dynamic") else 1e-4)
    assert losses[-1] < 0.99 * losses[0]
    trainer.save_adapters(tmp_path / "adapters.safetensors")
    tuned = train.with_adapters(model, tmp_path / "adapters.safetensors")
    assert_same_weights(tuned, trainer.model)
    np.testing.assert_array_equal(tuned.weights["w"], model.weights["w"])
    answer = tuned.compile().run({"x": X})["y"]
    assert np.mean((answer - targets) ** 2) == pytest.approx(trainer.step({"x": X}, targets), rel=1e-4)
    tuned.save(tmp_path / "saved.onnx")
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert error(onnxruntime.InferenceSession(tmp_path / "saved.onnx", settings).run(None, {"x": X})[0], answer) < 1e-3


@pytest.mark.parametrize("as_file", ["onnx", "tflite"])
def test_adapters_on_a_full_integer_network_learn_as_on_its_float_original(as_file):
    (x, labels), exact = pictures(12), convolutional(width=16)
    small = dunnock.quantize(exact, [{"x": one[None]} for one in x], ends="int8", max_error=1)
    small = dunnock.load(as_tflite(small)) if as_file == "tflite" else small
    form = small.inputs[0].quantization
    stored = np.rint(x / form.scale + form.zero_point).clip(-128, 127).astype(np.int8)
    trainer = train.Trainer(small, adapters=train.LowRank(rank=2), optimizer=train.Adam(learning_rate=0.01))
    assert len(trainer.trainable) == 3
    history = trainer.fit(samples(stored, labels), epochs=30)
    assert history[-1].loss < history[0].loss / 2
    session = dunnock.load(as_tflite(trainer.model)).compile()
    assert [session.run({"x": one[None]})["y"].argmax() for one in stored] == labels.tolist()


def test_adapters_are_saved_with_a_head_and_refused_by_another_model(tmp_path):
    (x, labels), path = pictures(6), tmp_path / "adapters.safetensors"
    model = train.with_head(convolutional(), classes=3)
    trainer = train.Trainer(model, trainable=["head.*"], adapters=train.LowRank(rank=2))
    trainer.fit(samples(x, labels), epochs=2)
    trainer.save_adapters(path)
    assert_same_weights(train.with_adapters(model, path), trainer.model)
    assert in_onnx_runtime(train.with_adapters(model, path), tmp_path, {"x": x[:1]}).shape == (1, 3)
    trainer = train.Trainer(convolutional(), adapters=train.LowRank(rank=2))
    trainer.save_adapters(path)
    for other, message in ((dense(), "no layer with the weight"), (convolutional(width=4), "is for the shape")):
        with pytest.raises(DunnockError, match=message):
            train.with_adapters(other, path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DunnockError, match="not a sound file of adapters"):
        train.with_adapters(model, path)
    with pytest.raises(DunnockError, match="has no adapters"):
        train.Trainer(dense()).save_adapters(path)


def test_frozen_float_weights_are_held_once_under_adapters():
    nodes = [node("MatMul", "x a", "h"), node("Tanh", "h", "t"), node("MatMul", "t b", "y")]
    model = build(nodes, {"x": ("n", 256)}, "y", a=normal(0, 256, 256), b=normal(1, 256, 256))
    assert train.Trainer(model, adapters=train.LowRank(rank=2)).memory.weights < 1.1 * 2 * 256 * 256 * 4


@pytest.fixture
def front_runs(monkeypatch):
    counts, call = [], Front.__call__
    monkeypatch.setattr(Front, "__call__", lambda *a: counts.append(len(next(iter(a[1].values())))) or call(*a))
    return counts


def head_trainer():
    return train.Trainer(dense(), trainable=["last.*"], optimizer=train.Adam(learning_rate=0.05), batch_size=8)


def test_the_features_of_a_frozen_front_are_computed_once(front_runs, monkeypatch):
    data, held = samples(*points(30)), samples(*points(9, 1))
    trainer = head_trainer()
    history = trainer.fit(data, epochs=4, validation=held)
    assert sum(front_runs) == 39
    monkeypatch.setattr("dunnock.train.engine.split_front", lambda *_: None)
    whole = head_trainer()
    expected = whole.fit(data, epochs=4, validation=held)
    assert [each.validation.loss for each in history] == pytest.approx([each.validation.loss for each in expected])
    assert_same_weights(trainer.model, whole.model, atol=1e-6)


@pytest.mark.parametrize("room", [1 << 26, 8000])
def test_samples_that_change_or_find_no_room_are_computed_again(room, monkeypatch):
    class Drifting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            x, label = super().__getitem__(index)
            return (x + np.float32(self.reads / 99), label) if index % 2 else (x, (label + self.reads // 30) % 3)

    def weights(most_bytes):
        monkeypatch.setattr("dunnock.train.trainer.MOST_BYTES", most_bytes)
        (trainer := head_trainer()).fit(Drifting(samples(*points(30))), epochs=3)
        return trainer.model

    assert_same_weights(weights(room), weights(0))


def test_a_front_ends_where_the_samples_of_a_batch_meet(monkeypatch):
    nodes = [node("MatMul", "x a", "h"), node("ReduceMean", "h", "mean", axes=[0]), node("Sub", "h mean", "centred")]
    nodes += [node("MatMul", "centred b", "t"), node("MatMul", "t c", "y")]
    model = build(nodes, {"x": ("n", 4)}, "y", a=normal(0, 4, 4), b=normal(1, 4, 4), c=normal(2, 4, 3))

    def losses():
        return [
            each.loss
            for each in train.Trainer(model, trainable=["c"], batch_size=4).fit(samples(*points(12)), epochs=3)
        ]

    cached = losses()
    monkeypatch.setattr("dunnock.train.engine.split_front", lambda *_: None)
    assert cached == pytest.approx(losses())
