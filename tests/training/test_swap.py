"""Weights and the optimiser's state in a file."""

import errno
import os
from pathlib import Path

import psutil
import pytest

from dunnock import DunnockError, train
from dunnock.backends.watching import Watch
from dunnock.train.engine import Engine
from tests.nntrainer.files import SMALL_INI, write_small
from tests.quantizer.models import build, node, normal
from tests.test_cli import invoke
from tests.training.models import assert_same_weights, convolutional, dense, pictures, samples


def swap_files(folder):
    return [each for each in psutil.Process().memory_maps(grouped=False) if each.path.startswith(str(folder))]


@pytest.mark.parametrize("options", [{}, {"adapters": train.LowRank(rank=2)}])
def test_it_gives_the_same_run_and_checkpoint(options, tmp_path):
    data = samples(*pictures(12))

    def run(epochs, name, **swap):
        trainer = train.Trainer(convolutional(width=16), optimizer=train.Adam(), batch_size=4, **options, **swap)
        history = trainer.fit(data, epochs=epochs, validation=data, keep_best=True, checkpoint=tmp_path / name)
        return [each.loss for each in history], trainer.model

    expected, model = run(3, "plain")
    run(1, "swapped", swap=tmp_path / "new" / "swap")
    losses, swapped = run(3, "swapped", swap=tmp_path / "new" / "swap")
    assert losses == pytest.approx(expected, rel=1e-5)
    assert_same_weights(swapped, model, atol=1e-5)
    assert not list((tmp_path / "new" / "swap").iterdir())


def test_only_what_is_in_use_is_resident(tmp_path):
    weights = {f"w{at}": normal(at, 512, 512) / 23 for at in range(12)}
    nodes = [node("MatMul", f"x{at} w{at}", f"x{at + 1}") for at in range(12)]
    model = build(nodes, {"x0": ("n", 512)}, "x12", **weights)
    trainer = train.Trainer(model, optimizer=train.Adam(), batch_size=2, swap=tmp_path)
    sizes, drop = [], trainer._engine.home.release

    def measure():
        sizes.append(sum(each.rss for each in swap_files(tmp_path)))
        drop()

    trainer._engine._arena.watch(lambda *_: Watch(on_step=measure))
    trainer.step({"x0": normal(0, 2, 512)}, [1, 2])
    assert sum(each.size for each in swap_files(tmp_path)) > 36 << 20
    assert 1 << 20 <= max(sizes) < 13 << 20
    assert sum(each.rss for each in swap_files(tmp_path)) == 0
    assert trainer.memory.weights < 4 << 20


def test_a_full_disk_or_a_wrong_folder_is_refused_at_the_start(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(DunnockError, match="swap file cannot be made"):
        train.Trainer(dense(), swap=tmp_path / "file")
    assert (tmp_path / "file").read_text() == "kept"

    def allocate(descriptor, start, size, real=os.posix_fallocate):
        if size > 8192:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor, start, size)

    monkeypatch.setattr(os, "posix_fallocate", allocate)
    monkeypatch.setattr(Engine, "prepare", lambda *_: pytest.fail("it compiled"))
    with pytest.raises(DunnockError, match=r"bytes cannot be made.*No space left"):
        train.Trainer(convolutional(width=16), swap=tmp_path)


@pytest.mark.parametrize("key", ["fsu", "memory_swap"])
def test_an_ini_turns_it_on(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    invoke(f"train {write_small(tmp_path)} -o plain.bin")
    write_small(
        tmp_path, SMALL_INI.replace("epochs = 3", f"epochs = 3\n{key} = true\n{key}_path = swap\n{key}_lookahead = 1")
    )
    seen, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda *given: seen.append(swap_files(tmp_path / "swap")) or step(*given))
    invoke("train model.ini -o swapped.bin")
    assert seen and all(seen)
    assert Path("swapped.bin").read_bytes() == Path("plain.bin").read_bytes()
