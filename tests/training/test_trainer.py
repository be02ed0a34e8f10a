"""Steps, against the same arithmetic written out in NumPy."""

import math
import re

import numpy as np
import pytest

import dunnock
from dunnock import DunnockError, train
from tests.quantizer.models import model_bytes, node, normal
from tests.training.models import (
    assert_same_weights,
    convolutional,
    dense,
    in_onnx_runtime,
    pictures,
    points,
    samples,
)

X, LABELS = points(6)


def by_hand(weights, x, labels):
    """The dense model's cross-entropy, and its gradients."""
    active = np.tanh(x @ weights["first.weight"].T + weights["first.bias"])
    powers = np.exp(active @ weights["last.weight"].T + weights["last.bias"])
    chances = powers / powers.sum(1, keepdims=True)
    last = (chances - np.eye(3)[labels]) / len(x)
    first = last @ weights["last.weight"] * (1 - active**2)
    gradients = first.T @ x, first.sum(0), last.T @ active, last.sum(0)
    return -np.log(chances[np.arange(len(x)), labels]).mean(), dict(zip(weights, gradients))


def sgd(w, g, kept, step):
    kept["v"] = 0.9 * kept.get("v", 0) + g + 0.1 * w
    return w - 0.05 * kept["v"]


def adam(w, g, kept, step):
    kept["m"], kept["v"] = 0.9 * kept.get("m", 0) + 0.1 * g, 0.999 * kept.get("v", 0) + 0.001 * g * g
    return w - 0.05 * kept["m"] / (1 - 0.9**step) / (np.sqrt(kept["v"] / (1 - 0.999**step)) + 1e-8)


RULES = {
    "sgd": (train.SGD(learning_rate=0.05, momentum=0.9, weight_decay=0.1), sgd),
    "adam": (train.Adam(learning_rate=0.05, weight_decay=0.1), lambda w, g, *rest: adam(w, g + 0.1 * w, *rest)),
    "adamw": (train.AdamW(learning_rate=0.05, weight_decay=0.1), lambda w, *rest: adam(w * 0.995, *rest)),
    "schedule": (train.SGD(learning_rate=lambda step: 0.2 / (1 + step)), lambda w, g, _, step: w - 0.2 / step * g),
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("rule", "clip_norm"), [*((rule, None) for rule in RULES), ("sgd", 0.1)])
def test_steps(rule, clip_norm, backend):
    model, (optimizer, update) = dense(), RULES[rule]
    trainer = train.Trainer(model, optimizer=optimizer, batch_size=6, clip_norm=clip_norm, backends=[backend])
    weights = {name: array.astype(np.float64) for name, array in model.weights.items()}
    kept = {name: {} for name in weights}
    for step, count in enumerate([6, 6, 4, 6], 1):
        loss, gradients = by_hand(weights, X[:count], LABELS[:count])
        assert trainer.step({"x": X[:count]}, LABELS[:count]) == pytest.approx(loss, rel=1e-5)
        shrink = min(1, (clip_norm or math.inf) / math.sqrt(sum((g * g).sum() for g in gradients.values())))
        weights = {name: update(w, gradients[name] * shrink, kept[name], step) for name, w in weights.items()}
    for name, expected in weights.items():
        np.testing.assert_allclose(trainer.model.weights[name], expected, atol=1e-5)
    assert_same_weights(model, dense())


def test_schedules():
    rates = {
        train.StepDecay(initial=1, steps=2, factor=0.5): [1, 1, 0.5, 0.25],
        train.ExponentialDecay(initial=1, steps=2, factor=0.25): [1, 0.5, 0.25, 1 / 32],
        train.LinearDecay(initial=1, steps=4, final=0.2): [1, 0.8, 0.6, 0.2],
        train.CosineDecay(initial=1, steps=3): [1, 0.75, 0.25, 0],
    }
    for schedule, expected in rates.items():
        assert [schedule(step) for step in (0, 1, 2, 5)] == pytest.approx(expected)


def test_a_last_softmax_one_hot_labels_and_a_batch_of_one_change_nothing():
    plain, other = train.Trainer(dense()), train.Trainer(dense(1, ["Softmax"]))
    for _ in range(3):
        assert other.step({"x": X}, np.eye(3)[LABELS]) == pytest.approx(plain.step({"x": X}, LABELS), rel=1e-6)
    assert_same_weights(plain.model, other.model, atol=1e-6)
    assert other.model.inputs == dense(1).inputs


def test_the_other_losses():
    targets, outputs = np.eye(3)[LABELS], dense(ending=["Sigmoid"]).compile().run({"x": X})["y"]
    expected = {
        "mse": np.mean((outputs - targets) ** 2),
        "binary_cross_entropy": -np.mean(np.log(np.where(targets, outputs, 1 - outputs))),
    }
    for name, loss in expected.items():
        assert train.Trainer(dense(ending=["Sigmoid"]), loss=name).step({"x": X}, targets) == pytest.approx(loss, 1e-5)


def changed(before, after):
    return {name for name, array in before.weights.items() if not np.array_equal(array, after.weights[name])}


def test_only_the_named_weights_and_their_own_statistics_change(tmp_path):
    model, (x, labels) = convolutional(), pictures(6)
    trainer = train.Trainer(model, trainable=["fc.*", "norm0.gain"])
    before = trainer.model
    trainer.step({"x": x}, labels)
    assert changed(model, before) == set()
    assert changed(model, trainer.model) == {"fc.weight", "fc.bias", "norm0.gain", "norm0.mean", "norm0.variance"}
    first = dunnock.load(
        model_bytes([node("Conv", "x w", "y", pads=[1] * 4)], {"x": x.shape}, "y", {"w": model.weights["conv0.weight"]})
    )
    seen = first.compile().run({"x": x})["y"]
    np.testing.assert_allclose(trainer.model.weights["norm0.mean"], 0.16 + 0.2 * seen.mean((0, 2, 3)), 1e-5)
    np.testing.assert_allclose(trainer.model.weights["norm0.variance"], 1.6 + 0.2 * seen.var((0, 2, 3), ddof=1), 1e-5)
    logits = in_onnx_runtime(trainer.model, tmp_path, {"x": x[:1]})[0]
    expected = np.log(np.exp(logits).sum()) - logits[labels[0]]
    assert trainer.evaluate(samples(x[:1], labels)).loss == pytest.approx(expected, rel=1e-5)


def test_dropout_acts_only_in_steps_and_follows_the_seed():
    nodes = [node("Mul", "x w", "scaled"), node("Dropout", "scaled rate", "y")]
    weights, x = {"w": np.ones(4000, np.float32), "rate": np.float32(0.25)}, np.ones((1, 4000), np.float32)
    model = dunnock.load(model_bytes(nodes, {"x": ("n", 4000)}, "y", weights))

    def dropped(seed):
        trainer = train.Trainer(model, loss="mse", optimizer=train.SGD(learning_rate=1), seed=seed)
        assert trainer.evaluate(samples(x, 0 * x)).loss == 1
        loss, mask = trainer.step({"x": x}, 0 * x), trainer.model.weights["w"] == 1
        assert loss == pytest.approx((1 - mask.mean()) / 0.75**2)
        trainer.step({"x": x}, 0 * x)
        assert np.mean(trainer.model.weights["w"] == 1) == pytest.approx(1 / 16, abs=0.015)
        return mask

    assert dropped(0).mean() == pytest.approx(0.25, abs=0.03)
    assert np.array_equal(dropped(1), dropped(1)) and not np.array_equal(dropped(0), dropped(1))


@pytest.mark.parametrize("norm", [True, False], ids=["by recomputing", "in parts too"])
@pytest.mark.slow
def test_the_smallest_budget_that_is_named_gives_the_same_steps(norm):
    model, (x, labels) = convolutional(norm=norm, layers=10, size=16), pictures(8, size=16)
    options = {"batch_size": 8, "threads": 1, "optimizer": train.SGD(learning_rate=0.01, momentum=0.9)}
    with pytest.raises(DunnockError, match="smallest budget") as refusal:
        train.Trainer(model, memory_budget="1kB", **options)
    least = int(re.search(r"works is ([0-9,]+)", str(refusal.value))[1].replace(",", ""))
    free, tight = train.Trainer(model, **options), train.Trainer(model, memory_budget=least, **options)
    assert tight.memory.total == least < (0.85 if norm else 0.5) * free.memory.total
    for count in (8, 5, 8):
        batch = {"x": x[:count]}, labels[:count]
        assert tight.step(*batch) == pytest.approx(free.step(*batch), rel=1e-4)
    assert_same_weights(free.model, tight.model, atol=1e-4)


def test_a_nan_changes_no_weight():
    trainer = train.Trainer(convolutional(), optimizer=train.Adam())
    x, labels = pictures(4)
    with pytest.raises(DunnockError, match="loss turned nan at step 1"):
        trainer.step({"x": x * np.nan}, labels)
    assert changed(convolutional(), trainer.model) == set()
    assert math.isfinite(trainer.step({"x": x}, labels))


def test_a_new_head_reads_what_the_old_one_read(tmp_path):
    old = dense(ending=["Softmax"])
    model = train.with_head(old, classes=5, dropout=0.5)
    assert set(model.weights) == {"first.weight", "first.bias", "head.weight", "head.bias"}
    expected = np.tanh(X @ old.weights["first.weight"].T + old.weights["first.bias"]) @ model.weights["head.weight"].T
    np.testing.assert_allclose(model.compile().run({"x": X})["logits"], expected, atol=1e-5)
    np.testing.assert_allclose(in_onnx_runtime(model, tmp_path, {"x": X}), expected, atol=1e-5)


def test_a_head_after_the_output_averages_the_tokens_that_count():
    nodes = [node("MatMul", "x w", "mixed"), node("Add", "mixed x", "y")]
    w, x, mask = normal(0, 4, 4), normal(1, 2, 3, 4), np.float32([[1, 1, 0], [1, 0, 0]])
    old = dunnock.load(model_bytes(nodes, {"x": ("n", "t", 4), "mask": ("n", "t")}, "y", {"w": w}))
    with pytest.raises(DunnockError, match="replace=False"):
        train.with_head(old, classes=2)
    model, tokens = train.with_head(old, classes=2, replace=False, mask="mask"), x @ w + x
    expected = np.stack([tokens[0, :2].mean(0), tokens[1, 0]]) @ model.weights["head.weight"].T
    np.testing.assert_allclose(model.compile().run({"x": x, "mask": mask})["logits"], expected, atol=1e-5)


def test_adapters_are_of_low_rank_and_are_merged(tmp_path):
    model, (x, labels) = convolutional(), pictures(12)
    adapters = train.LowRank(rank=2, alpha=4, weights=["conv*"])
    trainer = train.Trainer(model, trainable=["fc.bias"], adapters=adapters, optimizer=train.Adam(learning_rate=0.02))
    assert changed(model, trainer.model) == set()
    losses = [trainer.step({"x": x}, labels) for _ in range(30)]
    tuned = trainer.model
    assert losses[-1] < losses[0] / 2
    assert changed(model, tuned) == {"conv0.weight", "conv1.weight", "fc.bias"}
    assert (
        np.linalg.matrix_rank((tuned.weights["conv1.weight"] - model.weights["conv1.weight"]).reshape(8, -1), 1e-4) == 2
    )
    logits = in_onnx_runtime(tuned, tmp_path, {"x": x[:1]})[0]
    expected = np.log(np.exp(logits.astype(float)).sum()) - logits[labels[0]]
    assert trainer.evaluate(samples(x[:1], labels)).loss == pytest.approx(expected, abs=1e-5)


def test_the_front_of_a_quantised_model_stays_in_8_bits():
    x, labels = pictures(12)
    batches = [{"x": one[None]} for one in x]
    small = dunnock.quantize(convolutional(width=32), batches, max_error=1, measure_speed=False)
    trainer = train.Trainer(train.with_head(small, classes=3), trainable=["head.*"], backends=["cpu"])
    kernels = [step.kernel for _, step in trainer._engine.front._compiled.steps if "gemm" in step.kernel]
    assert kernels and all(kernel.startswith("8-bit") for kernel in kernels)
    trainer.fit(samples(x, labels), epochs=20)
    assert trainer.evaluate(samples(x, labels)).accuracy == 1


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            [
                node("MatMul", "x w", "a"),
                node("QuantizeLinear", "a scale", "q"),
                node("Mul", "q q", "r"),
                node("DequantizeLinear", "r scale", "b"),
                node("Add", "a b", "y"),
            ],
            "'r': it has no gradient",
        ),
        (
            [node("MatMul", "x w", "a"), node("Less", "a x", "b"), node("Cast", "b", "y", to=1)],
            "no gradient reaches the weight 'w'",
        ),
        (
            [
                node("MatMul", "x w", "a"),
                node("ScatterElements", "a at a", "b", reduction="mul"),
                node("ScatterElements", "b at b", "y", reduction="max"),
            ],
            "(?s)'y': it has no gradient.*'b': it has no gradient",
        ),
    ],
)
def test_a_gradient_that_cannot_be_had_is_refused(nodes, message):
    weights = {"w": normal(0, 4, 4), "scale": np.float32(0.1), "at": np.zeros((1, 4), np.int64)}
    with pytest.raises(DunnockError, match=message):
        train.Trainer(dunnock.load(model_bytes(nodes, {"x": ("n", 4)}, "y", weights)), loss="mse", batch_size=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": ["lats.*"]}, "matches no weight(.|\n)*'last.bias'"),
        ({"trainable": "last.*"}, "list of patterns"),
        ({"trainable": []}, "no float weights"),
        ({"loss": "hinge"}, "'mse'"),
        ({"batch_size": 0}, "batch_size"),
        ({"memory_budget": "lots"}, "200MB"),
        ({"optimizer": "sgd"}, "train.SGD"),
        ({"adapters": train.LowRank(weights=["*.bias"])}, "take no adapter"),
        ({"output": "z"}, "no output 'z'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(DunnockError, match=message):
        train.Trainer(dense(), **options)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, 2, 3, 0, 0], "label 3 of sample 3"),
        ([0, -1, 0, 0, 0, 0], "label -1"),
        ([0], "shape"),
        ("abcdef", "numbers"),
    ],
)
def test_bad_labels(labels, message):
    with pytest.raises(DunnockError, match=message):
        train.Trainer(dense()).step({"x": X}, labels)


def test_a_recurrent_layer_of_dynamic_length_trains_once_that_is_given():
    nodes = [node("Transpose", "x", "steps", perm=[1, 0, 2]), node("GRU", "steps w r", "all", hidden_size=3)]
    nodes.append(node("ReduceMean", "all", "y", axes=[0, 1], keepdims=0))
    model = dunnock.load(
        model_bytes(nodes, {"x": ("n", "t", 2)}, "y", {"w": normal(0, 1, 9, 2), "r": normal(1, 1, 9, 3)})
    )
    with pytest.raises(DunnockError, match="shapes="):
        train.Trainer(model)
    trainer, x = (
        train.Trainer(model, optimizer=train.SGD(learning_rate=1), shapes={"x": (16, 2, 2)}),
        X.reshape(6, 2, 2),
    )
    logits = model.compile().run({"x": x})["y"]
    first = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(6), LABELS])
    assert trainer.step({"x": x}, LABELS) == pytest.approx(first, rel=1e-5)
    assert trainer.step({"x": x}, LABELS) < first
