"""The kernel cache, and files whose writers are killed."""

import os
import random
import resource
import signal
import time

import numpy as np
import pytest

import dunnock
from dunnock import train
from dunnock.backends import cache
from dunnock.backends.cache import user_cache
from dunnock.backends.cpu.jit import cache as kernel_cache
from dunnock.train.checkpoints import FROZEN, Checkpoint, read_checkpoint
from tests.debugging.nets import IMAGE, network

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
NAME = "entry"
SETTINGS = dict.fromkeys(["loss", "batch_size", "seed", FROZEN])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DUNNOCK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def in_child(work):
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return child


def saver_of(kind, path):
    """What writes version 1 or 2, and what reads all its numbers back."""
    size = 500_000
    if kind == "model":
        g = dunnock.GraphBuilder()
        x = g.input("x", np.float32, (size,))
        models = {v: g.build({"y": g.add(x, g.constant(np.full(size, v, np.float32)))}) for v in (1, 2)}
        return lambda v: models[v].save(path), lambda: next(iter(dunnock.load(path).weights.values()))
    if kind == "checkpoint":
        return lambda v: Checkpoint({"w": np.full(size, v, np.float32)}, SETTINGS, {}).write(
            path
        ), lambda: read_checkpoint(path).tensors["w"]
    return lambda v: user_cache().store(NAME, bytes([v]) * size), lambda: np.frombuffer(
        user_cache().read(NAME), np.uint8
    )


@pytest.mark.parametrize("kind", ["model", "checkpoint", "cache entry"])
@pytest.mark.slow
def test_fifty_kills_each_leave_the_old_file_or_the_new(kind, folder, tmp_path):
    (write, read), rng, seen = saver_of(kind, tmp_path / "file"), random.Random(0), set()
    write(1)

    def write_for_ever():
        while True:
            write(2)
            write(1)

    for _ in range(50):
        writers = [in_child(write_for_ever) for _ in range(2)]
        time.sleep(rng.uniform(0, 0.06))
        for child in writers:
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
        numbers = read()
        assert numbers.size == 500_000 and numbers.min() == numbers.max()
        seen.add(numbers[0])
    assert seen == {1, 2}


def test_a_full_disk_keeps_the_old_entry_and_leaves_no_draft(folder):
    user_cache().store(NAME, b"old")

    def store_too_much():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        user_cache().store(NAME, bytes(10_000))

    assert os.waitpid(in_child(store_too_much), 0)[1] == 0
    assert user_cache().read(NAME) == b"old" and len(list(folder.iterdir())) == 1


def test_it_is_private_and_trusts_nothing_that_others_could_write(folder, monkeypatch):
    user_cache().store(NAME, b"code")
    (entry,) = folder.iterdir()
    assert not (folder.stat().st_mode | entry.stat().st_mode) & 0o077
    entry.chmod(0o666)
    assert user_cache().read(NAME) is None
    entry.chmod(0o600)
    real = os.fstat
    monkeypatch.setattr(os, "fstat", lambda file: os.stat_result((*real(file)[:4], os.geteuid() + 1, *real(file)[5:])))
    assert user_cache().read(NAME) is None


def test_it_is_bounded_and_drops_only_its_own_oldest(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 100_000)
    folder.mkdir()
    (folder / "notes.txt").write_bytes(b"")
    for number in range(300):
        user_cache().store(name := str(number), bytes(1000))
        os.utime(f"{user_cache()._path(name)}.entry", (number, number))
        assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 100_000
    assert user_cache().read("0") is None and user_cache().read("250") and (folder / "notes.txt").exists()


def test_an_upgrade_or_another_cpu_never_meets_old_code(folder, monkeypatch):
    g = dunnock.GraphBuilder()
    model, counts = g.build({"y": g.exp(g.input("x", np.float32, (9,)))}), []
    older_cpu = "cortex-a53" if os.uname().machine == "aarch64" else "x86-64"
    for change in (
        lambda: None,
        lambda: monkeypatch.setattr(kernel_cache, "release_mark", str),
        lambda: monkeypatch.setenv("DUNNOCK_CPU", older_cpu),
    ):
        change()
        assert (model.compile().run({"x": np.zeros(9, np.float32)})["y"] == 1).all()
        counts.append(len(list(folder.iterdir())))
    assert counts[0] < counts[1] < counts[2]


def test_weights_from_elsewhere_are_copied_in_or_refused():
    model, zeros = dunnock.load(network().SerializeToString()), np.zeros(8, np.float32)
    changed = train.with_weights(model, {"gain4": zeros, "bias4": zeros + 3})
    zeros += 1
    np.testing.assert_allclose(changed.compile().run(IMAGE)["pooled"], 3)
    with pytest.raises(dunnock.DunnockError) as caught:
        train.with_weights(model, {"gain9": zeros, "gain4": zeros[:3], "bias4": np.zeros(8)})
    assert len(caught.value.problems) == 3
