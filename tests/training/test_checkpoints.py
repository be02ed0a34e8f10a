"""Which runs a checkpoint resumes, and those of earlier versions. Never write the stored ones again."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from dunnock import DunnockError, train
from dunnock.train.engine import Engine
from tests.training.models import assert_same_weights, dense, points, samples, with_constants

POINTS = samples(*points(30))
CONTRARY = [(x, (label + 1) % 3) for x, label in POINTS]
STORED = Path(__file__).with_name("stored")


def trainer_of(model=None, **options):
    defaults = {"optimizer": train.Adam(learning_rate=0.05), "batch_size": 8}
    return train.Trainer(model or dense(), **defaults | options)


def stored_copy(name, folder):
    path = STORED / f"checkpoint_version_{name}.safetensors"
    return shutil.copy(path, folder), safetensors.numpy.load_file(path)


class Named(list):
    def __init__(self, items, *classes):
        super().__init__(items)
        self.classes = classes


class Augmented(list):
    def __getitem__(self, index):
        x, label = super().__getitem__(index)
        return x + np.random.default_rng().normal(0, 0.01, 4).astype(np.float32), label


def other_start():
    return train.with_weights(dense(), {"last.bias": np.ones(3, np.float32)})


OTHER_RUNS = {
    "inputs": ({}, {"dataset": samples(*points(30, seed=1))}, "other samples"),
    "one number": ({}, {"dataset": [*POINTS[:29], (POINTS[29][0] + 1e-3, POINTS[29][1])]}, "other samples"),
    "labels": ({}, {"dataset": CONTRARY}, "other samples or labels"),
    "augmented labels": ({}, {"dataset": Augmented(CONTRARY)}, "other samples or labels"),
    "classes": ({}, {"dataset": Named(POINTS, "a", "b", "d")}, r"classes was \['a', 'b', 'c'\]"),
    "validation": ({}, {"validation": POINTS[9:18]}, "other validation data"),
    "starting weights": ({"model": other_start}, {}, "started from other weights"),
    "operators": ({"model": lambda: dense(ending=["Relu"])}, {}, "other operators"),
    "batch": ({"batch_size": 4}, {}, "batch_size was 8, but is now 4"),
    "optimiser": ({"optimizer": train.AdamW()}, {}, "optimiser was 'Adam'"),
    "moments": ({"optimizer": train.SGD()}, {}, "another optimiser"),
    "trainable": ({"trainable": ["last.*"]}, {}, "trained other weights"),
}


@pytest.mark.parametrize("kind", OTHER_RUNS)
def test_another_runs_checkpoint_is_refused_and_nothing_changes(kind, tmp_path):
    options, changes, message = OTHER_RUNS[kind]
    path = tmp_path / "run"
    run = {"dataset": Named(POINTS, "a", "b", "c"), "validation": POINTS[:9], "keep_best": True, "checkpoint": path}
    trainer_of().fit(**run)
    before = path.read_bytes()
    model = options.get("model", dense)()
    trainer = trainer_of(**options | {"model": model})
    other = run | changes
    if not hasattr(other["dataset"], "classes"):
        other["dataset"] = type("Data", (type(other["dataset"]),), {"classes": ["a", "b", "c"]})(other["dataset"])
    with pytest.raises(DunnockError, match=message):
        trainer.fit(epochs=2, **other)
    assert path.read_bytes() == before
    assert_same_weights(trainer.model, model)


def test_a_run_that_resumes_says_so_even_on_augmented_data(tmp_path, capsys):
    first = trainer_of().fit(Augmented(POINTS), checkpoint=tmp_path / "run")
    assert not capsys.readouterr().err
    assert trainer_of().fit(Augmented(POINTS), epochs=2, checkpoint=tmp_path / "run")[:1] == first
    assert capsys.readouterr().err == f"Resuming from {tmp_path / 'run'}, after epoch 1.\n"


def test_a_trainer_goes_on_with_its_own_run_unless_that_would_undo_later_steps(tmp_path):
    trainer, whole = trainer_of(), trainer_of()
    for epochs in (1, 2):
        trainer.fit(POINTS, epochs=epochs, checkpoint=tmp_path / "run")
    whole.fit(POINTS, epochs=2)
    assert_same_weights(trainer.model, whole.model)
    trainer.fit(CONTRARY)
    with pytest.raises(DunnockError, match="started from other weights"):
        trainer.fit(POINTS, epochs=3, checkpoint=tmp_path / "run")


def test_ctrl_c_within_a_step_loses_no_step_and_repeats_none(tmp_path, monkeypatch):
    step = Engine.step

    def interrupted(engine, data):
        loss = step(engine, data)
        if engine.steps == 6:
            os.kill(os.getpid(), signal.SIGINT)
        return loss

    whole, resumed = trainer_of(), trainer_of()
    history = whole.fit(POINTS, epochs=3)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "step", interrupted)
        trainer_of().fit(POINTS, epochs=3, checkpoint=tmp_path / "run")
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert '\\"steps\\": 6' in (tmp_path / "run").read_text("latin-1")
    assert resumed.fit(POINTS, epochs=3, checkpoint=tmp_path / "run") == history
    assert_same_weights(resumed.model, whole.model)


@pytest.mark.parametrize(
    ("version", "options", "run"),
    [
        ("1", {}, {}),
        *(
            (
                version,
                {"trainable": ["last.*"], "adapters": train.LowRank(rank=2)},
                {"validation": POINTS[:9], "keep_best": True},
            )
            for version in "23"
        ),
    ],
)
def test_a_stored_checkpoint_of_one_epoch_opens(version, options, run, tmp_path):
    path, tensors = stored_copy(version, tmp_path)
    resumed, whole = trainer_of(**options), trainer_of(**options)
    resumed.fit(POINTS, checkpoint=path, **run)
    np.testing.assert_array_equal(resumed.model.weights["last.weight"], tensors["weight last.weight"])
    resumed.fit(POINTS, epochs=2, checkpoint=path, **run)
    whole.fit(POINTS, epochs=2, **run)
    assert_same_weights(resumed.model, whole.model, atol=1e-5)
    with pytest.raises(DunnockError, match="other samples"):
        trainer_of(**options).fit(CONTRARY, epochs=3, checkpoint=path, **run)


def test_constants_that_version_1_trained_keep_their_stored_values(tmp_path):
    """It holds five epochs, of which the fourth was the best."""
    path, tensors = stored_copy("1_constants", tmp_path)
    assert not np.array_equal(tensors["weight shift"], tensors["best shift"])
    for epochs in (5, 6, 7):  # The last finds it written again, as version 2.
        trainer = trainer_of(with_constants())
        trainer.fit(POINTS, epochs=epochs, validation=CONTRARY, keep_best=True, checkpoint=path)
        for name, array in trainer.model.weights.items():
            np.testing.assert_array_equal(array, tensors[f"best {name}"])
    latest = safetensors.numpy.load_file(path)
    np.testing.assert_array_equal(latest["weight shift"], tensors["weight shift"])
    assert not np.array_equal(latest["weight fc.bias"], tensors["weight fc.bias"])


def test_a_matrix_that_version_1_missed_joins_the_run(tmp_path):
    path, tensors = stored_copy("1_bias_only", tmp_path)
    model = with_constants()
    trainer = trainer_of(model, trainable=["fc.*"])
    trainer.fit(POINTS, checkpoint=path)
    assert_same_weights(trainer.model, train.with_weights(model, {"fc.bias": tensors["weight fc.bias"]}))
    trainer.fit(POINTS, epochs=2, checkpoint=path)
    assert not np.array_equal(trainer.model.weights["onnx::MatMul_7"], model.weights["onnx::MatMul_7"])


def test_version_1_is_still_refused_on_the_checks_that_it_holds(tmp_path):
    path, _ = stored_copy("1_bias_only", tmp_path)
    other = train.with_weights(with_constants(), {"onnx::MatMul_7": np.ones((4, 3), np.float32)})
    with pytest.raises(DunnockError, match="frozen weights were other"):
        trainer_of(other, trainable=["fc.*"]).fit(POINTS, checkpoint=path)
    path, _ = stored_copy("1", tmp_path)
    with pytest.raises(DunnockError, match="trained other weights"):
        trainer_of(trainable=["last.*"]).fit(POINTS, checkpoint=path)


def test_stored_adapters_open():
    tensors = safetensors.numpy.load_file(path := STORED / "adapters_version_1.safetensors")
    tuned, change = train.with_adapters(dense(), path), tensors["first.weight.lora_B"] @ tensors["first.weight.lora_A"]
    assert abs(change).max() > 0.01
    np.testing.assert_allclose(tuned.weights["first.weight"], dense().weights["first.weight"] + change, atol=1e-6)
    np.testing.assert_array_equal(tuned.weights["last.bias"], tensors["last.bias"])
