"""Epochs, validation and checkpoints."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from dunnock import DunnockError, train
from dunnock.train.checkpoints import read_checkpoint
from tests.training.models import assert_same_weights, convolutional, dense, pictures, points, samples

POINTS, PICTURES = samples(*points(30)), samples(*pictures(14))
STORED = Path(__file__).with_name("stored") / "checkpoint_version_1.safetensors"


def dense_trainer(**options):
    return train.Trainer(dense(), **{"optimizer": train.Adam(learning_rate=0.05), "batch_size": 8} | options)


class Stream:
    """Has no length, and fails when it has given `limit` samples in all."""

    def __init__(self, items, limit=-1):
        self.items, self.limit = items, limit

    def __iter__(self):
        return (self._given(at) for at in range(len(self.items)))

    def _given(self, at):
        self.limit -= 1
        if self.limit == -1:
            raise KeyboardInterrupt
        return self.items[at]


class Indexed(Stream):
    __getitem__ = Stream._given

    def __len__(self):
        return len(self.items)


def test_fit_is_steps_in_order_with_a_short_last_batch(capsys):
    fitted, stepped, (x, labels) = dense_trainer(), dense_trainer(), points(30)
    (epoch,) = fitted.fit(Stream([({"x": row[None]}, label) for row, label in POINTS]), progress=True)
    losses = [stepped.step({"x": x[at : at + 8]}, labels[at : at + 8]) for at in range(0, 30, 8)]
    assert epoch.loss == pytest.approx(np.average(losses, weights=[8, 8, 8, 6]))
    assert_same_weights(fitted.model, stepped.model)
    assert "Epoch 1/1: loss" in capsys.readouterr().err


def test_it_learns_and_reports_what_a_session_finds():
    trainer, (x, labels) = dense_trainer(), points(50, seed=1)
    history = trainer.fit(POINTS, epochs=5, validation=samples(x, labels))
    guesses = trainer.model.compile().run({"x": x})["y"].argmax(1)
    assert (
        history[-1].validation.accuracy == pytest.approx(np.mean(guesses == labels))
        and np.mean(guesses == labels) > 0.9
    )


def test_the_best_weights_are_kept_and_it_stops_early():
    trainer, contrary = dense_trainer(), [(x, (label + 1) % 3) for x, label in POINTS]
    history = trainer.fit(POINTS, epochs=50, validation=contrary, keep_best=True, patience=2)
    losses = [epoch.validation.loss for epoch in history]
    assert len(history) == np.argmin(losses) + 3 < 50
    assert trainer.evaluate(contrary).loss == min(losses)


@pytest.mark.parametrize("kind", [Stream, Indexed])
@pytest.mark.parametrize("limit", [2, 9, 14, 23, 41])
@pytest.mark.sampled(3)
def test_a_run_that_is_cut_resumes_to_the_same_result(kind, limit, tmp_path):
    def run(data, checkpoint):
        optimizer = train.AdamW(learning_rate=train.CosineDecay(initial=0.01, steps=12))
        trainer = train.Trainer(
            convolutional(dropout=0.3),
            optimizer=optimizer,
            batch_size=4,
            trainable=["fc.*", "norm*"],
            adapters=train.LowRank(rank=2),
        )
        options = {"epochs": 3, "validation": PICTURES[:4], "keep_best": True, "checkpoint_seconds": 0}
        return trainer.fit(data, checkpoint=checkpoint, **options), trainer.model

    history, whole = run(kind(PICTURES), None)
    with pytest.raises(KeyboardInterrupt):
        run(kind(PICTURES, limit), tmp_path / "run")
    # The second finds nothing left to do, and so reads the samples only once, to know them.
    for data in (kind(PICTURES), kind(PICTURES, len(PICTURES))):
        resumed_history, resumed = run(data, tmp_path / "run")
        assert resumed_history == history
        assert_same_weights(resumed, whole)


def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    spoilt, options = (
        [*POINTS[:20], (POINTS[20][0] * np.nan, 0), *POINTS[21:]],
        {"shuffle": False, "checkpoint_seconds": 0},
    )
    with pytest.raises(DunnockError, match="nan at step 3"):
        dense_trainer().fit(spoilt, checkpoint=tmp_path / "run", **options)
    resumed, whole = dense_trainer(), dense_trainer()
    assert read_checkpoint(tmp_path / "run").progress["samples"] == 16
    assert resumed.fit(POINTS, checkpoint=tmp_path / "run", **options) == whole.fit(POINTS, **options)
    assert_same_weights(resumed.model, whole.model)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (STORED.read_bytes()[:-9], "not a sound checkpoint"),
        (STORED.read_bytes().replace(b"history", b"mystery"), "not a sound checkpoint"),
        (STORED.read_bytes().replace(b'"version":"1"', b'"version":"9"'), "upgrade"),
        (safetensors.numpy.save({"w": np.ones(2)}), "not from a training run"),
    ],
    ids=["cut", "changed", "newer", "foreign"],
)
def test_a_file_that_is_no_checkpoint_is_left_alone(contents, message, tmp_path):
    (tmp_path / "run").write_bytes(contents)
    with pytest.raises(DunnockError, match=message):
        dense_trainer().fit(POINTS, checkpoint=tmp_path / "run")
    assert (tmp_path / "run").read_bytes() == contents


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (iter(POINTS), {}, "only once"),
        ([], {}, "no samples"),
        ([POINTS[0][0]], {}, "sample 0 is not a pair"),
        ([*POINTS, (POINTS[0][0], 7)], {}, "label 7 of sample 30"),
        ([POINTS[0], (POINTS[0][0][:3], 0)], {"shuffle": False}, r"\[3\] in sample 1"),
        ([({"z": POINTS[0][0]}, 0)], {}, "keys 'x'"),
        (POINTS, {"patience": 2}, "need validation"),
        (POINTS, {"checkpoint": "no/such/folder/run"}, "cannot be written"),
    ],
)
def test_bad_data(data, options, message):
    with pytest.raises(DunnockError, match=message):
        dense_trainer().fit(data, **options)
