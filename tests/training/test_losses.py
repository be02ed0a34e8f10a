"""Losses of the user's own, ignored labels, and samples of different sizes."""

import numpy as np
import pytest

import dunnock
from benchmarks.loss_jobs import JOBS, PYTORCH_LOSSES, our_losses
from dunnock import DunnockError, train
from tests.quantizer.models import build, node, normal
from tests.training.models import assert_same_weights, convolutional, dense, pictures, points, samples

X, LABELS = points(6)
TARGETS = {"target": (np.float32, (3,))}


def squared(g, outputs, labels):
    miss = g.subtract(outputs["y"], labels["target"])
    return g.mean(g.multiply(miss, miss), axis=1)


def tagger():
    """Each token sees the mean of its sequence, so padding would change every answer."""
    nodes = [node("ReduceMean", "x", "mean", axes=[1]), node("Add", "x mean", "mixed"), node("MatMul", "mixed w", "y")]
    return build(nodes, {"x": ("n", "length", 4)}, "y", w=normal(0, 4, 3))


def tagger_by_hand(w, sequences, tags):
    rows = np.concatenate([x + x.mean(0) for x in sequences]).astype(float)
    tags = np.concatenate(tags)
    rows, tags = rows[tags != -100], tags[tags != -100]
    chances = np.exp(rows @ w) / np.exp(rows @ w).sum(1, keepdims=True)
    loss = -np.log(chances[np.arange(len(tags)), tags]).mean()
    return loss, rows.T @ (chances - np.eye(3)[tags]) / len(tags), np.mean(chances.argmax(1) == tags)


def tagged(lengths):
    tags = [np.arange(length) % 3 for length in lengths]
    tags[0][:2], tags[-1][:] = -100, -100
    return [normal(seed, length, 4) for seed, length in enumerate(lengths)], tags


@pytest.mark.parametrize("job", JOBS)
def test_a_loss_function_follows_pytorch(job):
    assert our_losses(job) == pytest.approx(PYTORCH_LOSSES[job], rel=1e-4)


def test_a_loss_function_fits_resumes_and_evaluates_as_a_built_in_one(tmp_path):
    targets = normal(1, 6, 3)
    built_in = train.Trainer(dense(), loss="mse", batch_size=4)
    expected = built_in.fit(samples(X, targets), epochs=3, validation=samples(X, targets))
    data = [(x, {"target": target}) for x, target in zip(X, targets)]
    for epochs in (1, 3):
        own = train.Trainer(dense(), loss=squared, labels=TARGETS, batch_size=4)
        history = own.fit(data, epochs=epochs, validation=samples(X, targets), checkpoint=tmp_path / "run")
    assert [each.validation.loss for each in history] == pytest.approx([each.validation.loss for each in expected])
    assert_same_weights(own.model, built_in.model, atol=1e-6)


def test_weights_of_an_output_that_the_loss_does_not_read_stay():
    nodes = [node("MatMul", "x a", "y"), node("MatMul", "x b", "other")]
    model = build(nodes, {"x": ("n", 4)}, "y other", a=normal(0, 4, 3), b=normal(1, 4, 3))
    assert list(train.Trainer(model, loss=squared, labels=TARGETS).trainable) == ["a"]


def test_a_loss_that_compares_samples_is_never_taken_in_micro_batches():
    def spread(g, outputs, labels):
        return g.sum(g.abs(g.subtract(outputs["y"], g.mean(outputs["y"], axis=0, keepdims=True))), axis=1)

    def smallest(loss, labels):
        with pytest.raises(DunnockError, match="smallest budget") as refusal:
            train.Trainer(convolutional(norm=False), loss=loss, labels=labels, memory_budget=1, batch_size=32)
        return int(str(refusal.value).split("works is ")[1].split()[0].replace(",", ""))

    assert smallest(spread, {}) > 2 * smallest(squared, TARGETS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda g, o, _: g.sum(o["y"])}, "for each sample"),
        ({"loss": lambda g, o, _: o["z"]}, "the output 'z'.*\n.*'y'"),
        ({"loss": squared}, "the label 'target'.*\n.*declare it"),
        ({"loss": lambda g, o, _: None}, "gave None"),
        ({"loss": lambda g, _, labels: labels["target"], "labels": TARGETS}, "reads no output"),
        ({"loss": squared, "labels": {"target": np.float32}}, "is declared as"),
        ({"loss": squared, "labels": TARGETS, "output": "y"}, "output= cannot go"),
        ({"labels": TARGETS}, "those of a loss function"),
    ],
)
def test_a_wrong_loss_is_refused(options, message):
    with pytest.raises(DunnockError, match=message):
        train.Trainer(dense(), **options)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"other": X}, "keys 'target'"),
        ({"target": X}, r"shape \[6, 4\]"),
        ({"target": np.full((6, 3), np.nan)}, "holds nan"),
        ({"target": ["a"] * 6}, "must be numbers"),
    ],
)
def test_wrong_labels_of_a_loss_function_are_refused(labels, message):
    with pytest.raises(DunnockError, match=message):
        train.Trainer(dense(), loss=squared, labels=TARGETS).step({"x": X}, labels)


@pytest.mark.parametrize("lengths", [(5, 5, 5), (5, 9, 5, 2)])
@pytest.mark.parametrize("through_fit", [False, True])
def test_the_mean_is_over_the_labels_that_are_not_ignored(lengths, through_fit):
    (sequences, tags), w = tagged(lengths), tagger().weights["w"]
    loss, gradient, accuracy = tagger_by_hand(w, sequences, tags)
    trainer = train.Trainer(tagger(), optimizer=train.SGD(learning_rate=1), batch_size=4)
    metrics = trainer.evaluate(samples(sequences, tags))
    assert (metrics.loss, metrics.accuracy) == pytest.approx((loss, accuracy), rel=1e-5)
    if through_fit:
        found = trainer.fit(samples(sequences, tags))[0].loss
    else:
        found = trainer.step({"x": sequences if len(set(lengths)) > 1 else np.stack(sequences)}, tags)
    assert found == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(trainer.model.weights["w"], w - gradient, atol=1e-5)


def test_a_batch_that_is_all_ignored_teaches_nothing():
    trainer = train.Trainer(dense())
    assert trainer.step({"x": X}, [-100] * 6) == 0
    assert_same_weights(trainer.model, dense())
    with pytest.raises(DunnockError, match="-99 of sample 0 is out of range"):
        trainer.step({"x": X}, [-99] * 6)


def test_class_numbers_and_soft_labels_take_turns_on_one_state():
    numbered, mixed = (train.Trainer(dense(), optimizer=train.Adam()) for _ in range(2))
    nearly_hot = np.eye(3)[LABELS] + 1e-12
    for labels in (LABELS, nearly_hot, np.eye(3)[LABELS], nearly_hot):
        assert mixed.step({"x": X}, labels) == pytest.approx(numbered.step({"x": X}, LABELS), rel=1e-5)


def test_an_open_dimension_is_asked_for():
    trainer = train.Trainer(tagger())
    with pytest.raises(DunnockError, match="no size was given"):
        _ = trainer.memory
    assert train.Trainer(tagger(), shapes={"x": (16, 900, 4)}).memory.activations > 16 * 900 * 12


def test_samples_of_other_sizes_than_the_model_takes_are_named():
    with pytest.raises(DunnockError, match=r"\[4\] in sample 0, but \[5\] in sample 1"):
        train.Trainer(dense()).fit([(X[0], 0), (normal(0, 5), 1)], shuffle=False)


@pytest.mark.parametrize("pooling", ["GlobalAveragePool", "ReduceMean"])
def test_a_head_for_each_pixel_learns_a_mask(pooling, tmp_path):
    nodes = [node("Conv", "x w", "conv", strides=[2, 2]), node("Relu", "conv", "relu")]
    nodes += [node(pooling, "relu", "pooled", **{"axes": [2, 3]} if pooling == "ReduceMean" else {})]
    nodes += [node("Flatten", "pooled", "flat"), node("MatMul", "flat fc", "y")]
    model = build(nodes, {"x": (1, 3, 8, 8)}, "y", w=normal(0, 12, 3, 2, 2), fc=normal(1, 12, 5))
    x = pictures(8)[0] * 0 + normal(2, 8, 3, 1, 1)
    masks = np.broadcast_to(x.argmax(1), (8, 8, 8)).copy()
    masks[:, 0] = -100
    model = train.with_head(model, classes=3, per_pixel=True)
    assert model.outputs[0].shape == (1, 3, 8, 8)
    trainer = train.Trainer(model, trainable=["head.*"], optimizer=train.Adam(learning_rate=0.1))
    trainer.fit(samples(x, masks), epochs=40)
    trainer.model.save(tmp_path / "tuned.tflite")
    session = dunnock.load(tmp_path / "tuned.tflite").compile()
    assert all(
        (session.run({"x": one[None]})["logits"].argmax(1)[0, 1:] == mask[1:]).all() for one, mask in zip(x, masks)
    )
