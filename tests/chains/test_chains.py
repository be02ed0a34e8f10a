"""Each kind of model through each chain of jobs. A job is right by an oracle, or refused at its start, as `check` says.

The oracle of a model that a job has changed is its saved file, in ONNX Runtime. Each job is also held to the model
before it, so that a fault which the file shares is found too.
"""

import itertools

import numpy as np
import pytest

import dunnock
from dunnock import DunnockError, train
from tests.chains.kinds import KINDS, ROWS, ini_file, onnx_runs
from tests.export.tools import run_program
from tests.quantizer.models import normal
from tests.saving.files import saved_bytes

JOBS = ("train", "quantise", "head", "reload")
FLAGS = {"train": "training", "quantise": "quantizing", "head": "new_head", "reload": "saving", "export": "exporting"}
CHAINS = [
    *(chain for length in (0, 1, 2) for chain in itertools.product(JOBS, repeat=length)),
    ("head", "train", "quantise", "reload"),
    ("reload", "head", "train", "reload"),
    ("quantise", "reload", "head", "train"),
    ("train", "reload", "train", "quantise"),
]
LONG_CHAINS = [pytest.param(chain, marks=pytest.mark.long) for chain in itertools.product(JOBS, repeat=3)]
RATE = 0.5
RUNNER = """#include <stdio.h>
#include <stdlib.h>
#include "model.h"
int main(void) {
    void *arena = aligned_alloc(64, (MODEL_ARENA_BYTES + 63) / 64 * 64);
    static double x[64], y[64];
    model_start(arena);
    while (fread(x, MODEL_INPUT_0_BYTES, 1, stdin)) {
        if (model_run(arena, (void *)x, (void *)y)) return 1;
        fwrite(y, MODEL_OUTPUT_0_BYTES, 1, stdout);
    }
    return 0;
}
"""


def is_refused(kind, done, job):
    """Every refusal that is allowed. A job that is not listed here must work."""
    if kind.startswith("branching") and job == "train":
        return True  # Neither a gradient nor the batch passes through its branch.
    if job in ("quantise", "train"):
        last = [each for each in done if each in ("head", "quantise")][-1:]
        has_float_layer = last == ["head"] or (not last and kind != "quantised_tflite")
        return not has_float_layer
    return False


def runs_for(model):
    (info,) = model.inputs
    rows = ROWS if info.quantization is None else np.rint(ROWS / info.quantization.scale).clip(-128, 127)
    return [{info.name: row.reshape(1, *info.shape[1:]).astype(info.dtype)} for row in rows]


def shapes_of(model):
    return {name: x.shape for name, x in runs_for(model)[0].items()}


def real(model, results):
    """As a row of float64 for each run."""
    stored, quantization = np.array(results).astype(float).reshape(len(results), -1), model.outputs[0].quantization
    return stored if quantization is None else (stored - quantization.zero_point) * quantization.scale


def in_session(model, runs):
    session = model.compile(threads=1)
    return real(model, [y for inputs in runs for y in session.run(inputs).values()])


def in_file(model, runs, folder, **options):
    return real(model, onnx_runs(saved_bytes(model, folder), runs, **options))


def in_c(model, runs, folder):
    made = dunnock.export_c(model, folder, shapes=shapes_of(model))
    made.example.write_text(RUNNER)
    data = b"".join(x.tobytes() for inputs in runs for x in inputs.values())
    done = run_program("host", [made.example, made.object_file], data)
    return real(model, np.frombuffer(done.stdout, model.outputs[0].dtype).reshape(len(runs), -1))


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def trained(model, runs, folder, noise):
    """One step. The oracle's loss must fall as the gradient that the step took says that it will."""
    trainer = train.Trainer(model, loss="mse", optimizer=train.SGD(learning_rate=RATE), batch_size=len(runs), threads=1)
    before = in_file(model, runs, folder, carries_state=False)
    targets = before / 2 + normal(6, 1, 8) / 2
    batch = {name: np.concatenate([inputs[name] for inputs in runs]) for name in runs[0]}
    loss = np.mean((before - targets) ** 2)
    assert trainer.step(batch, targets) == pytest.approx(loss, rel=noise + 1e-5)
    tuned = trainer.model
    moves = [
        np.sum((tuned.weights[name].astype(float) - old.astype(float)) ** 2) for name, old in model.weights.items()
    ]
    fall = loss - np.mean((in_file(tuned, runs, folder, carries_state=False) - targets) ** 2)
    assert 0.7 < fall / (sum(moves) / RATE) < 1.05  # Short of 1 by the loss's curvature.
    assert all(not np.array_equal(tuned.weights[name], model.weights[name]) for name in trainer.trainable)
    return tuned


def quantised(model, runs, folder, noise):
    reports = []
    small = dunnock.quantize(model, runs, measure_speed=False, report=reports.append)
    assert any(layer.reason is None for layer in reports[0].layers)
    assert error(in_session(small, runs), in_session(model, runs)) <= min(0.1, 1.5 * reports[0].error + noise)
    return small


def headed(model, runs, folder, noise):
    """The old outputs are an affine function of the features that the new head is found to have read."""
    new = train.with_head(model, classes=8, seed=len(model.weights))
    logits = in_session(new, runs) - new.weights["head.bias"]
    features = np.linalg.lstsq(new.weights["head.weight"], logits.T)[0].T
    assert error(features @ new.weights["head.weight"].T, logits) < 1e-5
    terms, old = np.column_stack([features, np.ones(len(runs))]), in_session(model, runs)
    assert error(terms @ np.linalg.lstsq(terms, old)[0], old) <= noise
    return new


def reloaded(model, runs, folder, noise):
    again = dunnock.load(saved_bytes(model, folder))
    assert [(info.name, info.dtype) for info in again.inputs] == [(info.name, info.dtype) for info in model.inputs]
    assert error(in_session(again, runs), in_session(model, runs)) <= noise
    return again


def exported(model, runs, folder, noise):
    assert error(in_c(model, runs, folder), in_session(model, runs)) <= noise


WORK = {"train": trained, "quantise": quantised, "head": headed, "reload": reloaded, "export": exported}


class Unread:
    def __iter__(self):
        pytest.fail("it began to work")


def begin(job, model, folder):
    starts = {
        "train": lambda: train.Trainer(model, loss="mse"),
        "quantise": lambda: dunnock.quantize(model, Unread()),
        "head": lambda: train.with_head(model, classes=8),
        "reload": lambda: model.save(folder / "refused.onnx"),
        "export": lambda: dunnock.export_c(model, folder / "refused", shapes=shapes_of(model)),
    }
    starts[job]()


def prediction(job, model):
    return dunnock.check(model, shapes=shapes_of(model), **{FLAGS[job]: True})


def assert_refused_as_predicted(job, model, folder):
    report = prediction(job, model)
    with pytest.raises(DunnockError):
        begin(job, model, folder)
    assert not report.ok and not list(folder.glob("refused*"))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("chain", CHAINS + LONG_CHAINS, ids=lambda chain: "-".join(chain) or "as loaded")
@pytest.mark.parametrize("make", KINDS, ids=lambda make: make.__name__)
def test_a_chain_of_jobs(make, chain, tmp_path):
    kind = make(tmp_path)
    model, noise, runs = kind.model, kind.noise, runs_for(kind.model)
    assert error(in_session(model, runs), real(model, kind.oracle(runs))) <= noise
    for place, job in enumerate((*chain, "export")):
        if is_refused(make.__name__, chain[:place], job):
            assert_refused_as_predicted(job, model, tmp_path)
            return
        assert str(prediction(job, model)) == "No problems."
        if job == "quantise":
            noise = max(noise, 2e-2)  # Another runtime may round a tie the other way.
        model = WORK[job](model, runs, tmp_path, noise) or model
        assert error(in_file(model, runs, tmp_path), in_session(model, runs)) <= noise
    if kind.is_random:
        same = runs[:1] * 16
        for results in (in_session(model, same), in_file(model, same, tmp_path), in_c(model, same, tmp_path)):
            assert len(np.unique(results, axis=0)) > 2


@pytest.mark.parametrize("prepare", [lambda model: model, lambda model: train.with_head(model, classes=8)])
def test_an_ini_without_weights_is_refused_until_it_has_trained(prepare, tmp_path):
    model = prepare(dunnock.load(ini_file(tmp_path)))
    runs = runs_for(model)
    trainer = train.Trainer(model, loss="mse")
    for untrained in (model, trainer.model):
        for job in ("quantise", "reload", "export"):
            assert_refused_as_predicted(job, untrained, tmp_path)
        with pytest.raises(DunnockError, match="weights='random'"):
            in_session(untrained, runs)
    assert not dunnock.check(model).ok and dunnock.check(model, training=True, saving=True).ok
    trainer.step(runs[0], np.ones((1, 8)))
    assert error(in_file(trainer.model, runs, tmp_path), in_session(trainer.model, runs)) < 1e-5
