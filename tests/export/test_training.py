"""C programs that train, against the trainer that they were exported from."""

import numpy as np
import pytest

import dunnock
from benchmarks.loss_jobs import JOBS, PYTORCH_LOSSES, RATE, STEPS, batch_of
from dunnock import DunnockError, train
from tests.export.tools import build_program, run_built
from tests.nntrainer.files import DATA, SMALL_INI, needs_data, write_small
from tests.quantizer.models import normal
from tests.test_cli import invoke, report_of
from tests.training.models import assert_same_weights, convolutional, dense, pictures, points
from tests.training.test_frozen import X, packed_layer
from tests.training.test_losses import tagger


def records(*columns):
    return b"".join(np.asarray(part).tobytes() for sample in zip(*columns) for part in sample)


def trained_in_c(folder, data, epochs=1, target="host", name="net"):
    (folder / "data").write_bytes(data)
    command = build_program(target, [folder / f"{name}_main.c", folder / f"{name}.o"])
    done = run_built(command, arguments=[folder / "data", str(epochs), folder / "weights"])
    assert done.returncode == 0, done.stderr
    return list(map(float, done.stdout.split()))


def steps_of(trainer, x, labels, size, epochs=1):
    starts = [*range(0, len(x), size)] * epochs
    return [
        trainer.step({next(iter(trainer._signature.inputs)): x[at : at + size]}, labels[at : at + size])
        for at in starts
    ]


@pytest.mark.parametrize(
    ("schedule", "threads"),
    [
        (0.01, 2),
        (train.CosineDecay(initial=0.02, final=0.001, steps=5), 1),
        pytest.param(train.StepDecay(initial=0.02, steps=3), 1, marks=pytest.mark.slow),
        pytest.param(train.LinearDecay(initial=0.02, steps=5), 1, marks=pytest.mark.slow),
        pytest.param(train.ExponentialDecay(initial=0.02, steps=5), 1, marks=pytest.mark.slow),
    ],
)
def test_it_goes_on_from_where_the_trainer_stands(schedule, threads, tmp_path):
    def trainer_of():
        optimizer = train.AdamW(learning_rate=schedule)
        return train.Trainer(convolutional(dropout=0.2), optimizer=optimizer, batch_size=4, clip_norm=1, seed=3)

    (x, labels), trainer = pictures(10), trainer_of()
    trainer.step({"x": x[:4]}, labels[:4])
    dunnock.export_c(trainer, tmp_path, name="net", threads=threads)
    losses = trained_in_c(tmp_path, records(x, labels.astype(np.int32)), 2)
    assert losses == pytest.approx(steps_of(trainer, x, labels, 4, 2), abs=1e-4)
    (back := trainer_of()).read_weights(tmp_path / "weights")
    assert_same_weights(back.model, trainer.model, atol=1e-4)


@needs_data
@pytest.mark.parametrize("target", ["host", pytest.param("aarch64", marks=pytest.mark.slow)])
def test_mnist_ini_trains_to_the_trainers_losses(target, tmp_path):
    x, labels = abs(normal(0, 96, 1, 28, 28)), np.arange(96, dtype=np.int32) % 10
    trainer = train.Trainer(dunnock.load(DATA / "mnist.ini"), optimizer=train.Adam(learning_rate=0.01), batch_size=32)
    dunnock.export_c(trainer, tmp_path, name="net", target=target)
    losses = trained_in_c(tmp_path, records(x, labels), 3, target)
    assert losses == pytest.approx(steps_of(trainer, x, labels, 32, 3), abs=1e-4)


@pytest.mark.parametrize(
    "schedule",
    [
        "type = step\nlearning_rate = 0.05, 0.01\niteration = 4",
        "type = cosine\nmax_learning_rate = 0.05\nmin_learning_rate = 0.01\ndecay_steps = 5",
    ],
)
def test_an_ini_trains_in_c_as_it_says(schedule, tmp_path, monkeypatch):
    """Its one batch holds all samples, so that shuffling changes nothing."""
    monkeypatch.chdir(tmp_path)
    text = SMALL_INI.replace("batch_size = 4", "batch_size = 16").replace("learning_rate = 0.05\n", "")
    write_small(tmp_path, f"{text}[LearningRateScheduler]\n{schedule}\n")
    expected = [epoch["loss"] for epoch in report_of("train model.ini --epochs 8 -o python.bin")["epochs"]]
    invoke("export model.ini --training -o . --name net")
    assert trained_in_c(tmp_path, (tmp_path / "train.dat").read_bytes(), 8) == pytest.approx(expected, abs=1e-4)
    assert_same_weights(*(dunnock.load("model.ini", weights=file) for file in ("weights", "python.bin")), atol=1e-4)


@pytest.mark.slow
def test_a_loss_function_trains_in_c_as_in_pytorch(tmp_path):
    model, loss, labels = JOBS["detector"]
    trainer = train.Trainer(model(), loss=loss, labels=labels, optimizer=train.Adam(learning_rate=RATE), batch_size=4)
    dunnock.export_c(trainer, tmp_path, name="net")
    data = b"".join(records(images, *own.values()) for images, own in (batch_of("detector", at) for at in range(STEPS)))
    assert trained_in_c(tmp_path, data) == pytest.approx(PYTORCH_LOSSES["detector"], abs=1e-4)


def test_adapters_on_packed_weights_train_in_c(tmp_path):
    (model, _), targets = packed_layer("blocks 4 32", 512), normal(4, 5, 512)
    trainer = train.Trainer(model, loss="mse", adapters=train.LowRank(rank=2), batch_size=5)
    export = dunnock.export_c(trainer, tmp_path, name="net")
    assert export.weight_bytes < 1.2 * sum(array.nbytes for array in model.weights.values())
    assert trained_in_c(tmp_path, records(X, targets), 3) == pytest.approx(
        steps_of(trainer, X, targets, 5, 3), rel=1e-4
    )


_CALLS = r"""
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include "net.h"
static _Alignas(NET_ARENA_ALIGNMENT) char arena[NET_ARENA_BYTES];
static char kept[NET_STATE_BYTES];
int main(void) {
    float x[2 * 3 * 4], y[2 * 3 * 3], first[NET_WEIGHTS_COUNT], now[NET_WEIGHTS_COUNT], loss, again;
    int32_t tags[] = {0, 1, -100, 2, 2, 1}, wrong[] = {0, 1, 3, 2, 2, 1};
    int64_t length = 3, beyond = NET_SIZE_0_CAPACITY + 1;
    assert(fread(x, sizeof x, 1, stdin));
    net_start(arena);
    net_get_weights(arena, first);
    memcpy(kept, arena + NET_STATE_OFFSET, sizeof kept);
    assert(net_step(arena, 2, &length, x, wrong, &loss) == NET_BAD_LOSS);
    assert(net_step(arena, 0, &length, x, tags, &loss) == NET_BAD_SIZE);
    assert(net_step(arena, NET_BATCH + 1, &length, x, tags, &loss) == NET_BAD_SIZE);
    assert(net_step(arena, 2, &beyond, x, tags, &loss) == NET_BAD_SIZE);
    assert(!memcmp(kept, arena + NET_STATE_OFFSET, sizeof kept));
    net_set_learning_rate(arena, 0);
    assert(!net_step(arena, 2, &length, x, tags, &loss));
    net_get_weights(arena, now);
    assert(!memcmp(first, now, sizeof now));
    net_set_learning_rate(arena, -1);
    assert(!net_step(arena, 2, &length, x, tags, &loss) && !net_run(arena, 2, &length, x, y));
    net_set_weights(arena, first);
    assert(!net_step(arena, 2, &length, x, tags, &again) && again == loss);
    fwrite(y, sizeof y, 1, stdout);
    return 0;
}
"""


def test_each_function_of_the_header(tmp_path):
    x, trainer = normal(0, 2, 3, 4), train.Trainer(tagger(), optimizer=train.SGD(learning_rate=0.5), batch_size=4)
    export = dunnock.export_c(trainer, tmp_path, name="net", capacity={"x": (4, 7, 4)})
    (tmp_path / "calls.c").write_text(_CALLS)
    done = run_built(build_program("host", [tmp_path / "calls.c", export.object_file]), x.tobytes())
    assert done.returncode == 0, done.stderr
    trainer.step({"x": x}, [[0, 1, -100], [2, 2, 1]])
    expected = trainer.model.compile().run({"x": x})["y"]
    np.testing.assert_allclose(np.frombuffer(done.stdout, np.float32), expected.ravel(), atol=1e-5)
    assert b"alloc" not in export.object_file.read_bytes()


def test_what_c_cannot_do_is_refused(tmp_path):
    with pytest.raises(DunnockError, match="Python function"):
        dunnock.export_c(train.Trainer(dense(), optimizer=train.SGD(learning_rate=lambda _: 0.1)), tmp_path)
    with pytest.raises(DunnockError, match="no size was given"):
        dunnock.export_c(train.Trainer(tagger()), tmp_path)
    assert not list(tmp_path.iterdir())
    points(3)[0].tofile(tmp_path / "short")
    with pytest.raises(DunnockError, match="does not hold 67 finite floats"):
        train.Trainer(dense()).read_weights(tmp_path / "short")
