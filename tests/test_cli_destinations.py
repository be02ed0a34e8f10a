"""No command writes over what it reads, and a write that fails leaves the old file."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image

import dunnock
from dunnock.cli.destinations import check_destinations
from tests.nntrainer.files import SMALL_INI, write_small
from tests.test_cli import WEIGHTS, X, floats, invoke, write_model
from tests.test_cli_pictures import stage_detector
from tests.tflite_import.files import Operator, Tensor, around, fed, write

EXPORTED = ("out/dense.o", "out/dense.h", "out/dense_main.c")


@pytest.fixture(autouse=True)
def files(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    write_model("dense.onnx", nodes, [floats("x", 2, 3)], [floats("y", 2, 4)], w=WEIGHTS)
    onnx.save(onnx.load("dense.onnx"), "split.onnx", save_as_external_data=True, location="w.npy", size_threshold=0)
    for folder in ("samples", "out"):
        Path(folder).mkdir()
    np.save("x.npy", X)
    np.savez("x.npz", x=X)
    np.save("samples/1.npy", X)
    Image.new("RGB", (8, 8)).save("night.png")
    Path("labels.txt").write_text("a\nb\nc\nd")
    Path("preprocessor_config.json").write_text("{}")
    Path("small.bin").write_bytes(bytes(4 * (5 * 6 + 6 * 3 + 3)))
    shutil.copy(write_small(Path(), SMALL_INI), "net.ini")
    Path("outer.ini").write_text("[Model]\nbatch_size = 1\n[inner]\nbackbone = net.ini\n")
    Path("lite.ini").write_text("[Model]\nbatch_size = 1\n[inner]\nbackbone = lite.tflite\ninput_shape = 1:1:3\n")
    Path("lite.tflite").write_bytes(write(around(Operator("RELU", [fed(X[:1])], [Tensor((1, 3))]))))


def contents() -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def forbid_work(monkeypatch: pytest.MonkeyPatch) -> None:
    for owner, name in ((dunnock.Model, "compile"), (dunnock, "quantize")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("the work began"))
    monkeypatch.setattr("dunnock.export.files.exported_files", lambda *_: pytest.fail("the work began"))


@pytest.mark.parametrize(
    ("command", "link", "cause"),
    [
        ("run dense.onnx x.npy -o x.npy", None, "write over"),
        ("run dense.onnx x.npz -o samples/../x.npz", None, "write over"),
        ("run dense.onnx x=~/x.npy -o x.npy", None, "write over"),
        ("run dense.onnx x.npy -o ~/x.npy", None, "write over"),
        ("run dense.onnx x.npy -o y.npy", ("y.npy", "x.npy"), "write over"),
        ("run dense.onnx x.npy --labels labels.txt -o y.npy", ("y.npy", "labels.txt"), "write over"),
        ("run split.onnx x.npy -o w.npy", None, "write over"),
        ("inspect split.onnx --dot w.npy", None, "write over"),
        ("inspect dense.onnx --dot preprocessor_config.json", None, "write over"),
        ("inspect net.ini --weights small.bin --dot small.bin", None, "write over"),
        ("inspect outer.ini --dot net.ini", None, "write over"),
        ("inspect lite.ini --dot lite.tflite", None, "write over"),
        ("profile dense.onnx x.npy --trace x.npy", None, "write over"),
        ("profile dense.onnx --plot p.png", ("p.png", "dense.onnx"), "write over"),
        ("profile dense.onnx --trace p.svg --plot ./p.svg", None, "one file"),
        ("profile dense.onnx --trace t.json --plot p.svg", ("t.json", "p.svg"), "one file"),
        ("quantize dense.onnx samples -o q.onnx", ("q.onnx", "samples/1.npy"), "write over"),
        ("quantize split.onnx x.npy -o q.onnx", ("q.onnx", "w.npy"), "write over"),
        ("export dense.onnx -o out", ("out/dense.h", "dense.onnx"), "write over"),
        ("export dense.onnx -o out", ("out/dense_main.c", "samples"), "a folder"),
        ("export dense.onnx -o x.npy/out", None, "no folder"),
        ("inspect dense.onnx --dot absent/g.dot", None, "does not exist"),
        ("run dense.onnx x.npy -o y.npy", ("y.npy", "absent/y.npy"), "does not exist"),
        (f"run dense.onnx x.npy -o {'y' * 300}.npy", None, "too long"),
        ("run net.ini x.npy", None, "no weights"),
    ],
)
def test_refused_before_any_work(monkeypatch: pytest.MonkeyPatch, command: str, link: tuple | None, cause: str) -> None:
    if "~" in command:
        monkeypatch.setenv("HOME", os.getcwd())
    if link:
        Path(link[0]).symlink_to(Path(link[1]).absolute())
    before = contents()
    forbid_work(monkeypatch)
    assert cause in invoke(command, status=1).stderr
    assert contents() == before


def test_a_folder_stands_for_the_samples_in_it() -> None:
    Path("data").mkdir()
    Path("data/cats").symlink_to("../samples")
    Path("samples/up").symlink_to("../data")
    os.link("samples/1.npy", "other_name.npy")
    Path("data/tuned.onnx").touch()
    check_destinations({"-o": Path("data/tuned.onnx"), "--plot": None}, ["data", None])
    with pytest.raises(dunnock.DunnockError, match=r"write over 'data/cats/1\.npy'"):
        check_destinations({"-o": Path("other_name.npy")}, ["data"])
    shutil.copy("night.png", "samples/download")
    with pytest.raises(dunnock.DunnockError, match="write over"):
        check_destinations({"--checkpoint": Path("samples/download")}, ["data"])


def test_an_old_output_is_replaced_through_a_tilde(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOME", os.getcwd())
    Path("y.npy").write_text("old")
    invoke("run split.onnx x.npy -o ~/y.npy --backend reference")
    np.testing.assert_array_equal(np.load("y.npy"), X @ WEIGHTS)


def fail_at(monkeypatch: pytest.MonkeyPatch, name: str, call: int) -> None:
    """Makes one call of a function of `os` find the disk full. The kernel cache's calls do not count."""
    real, calls = getattr(os, name), []

    def failing(*arguments: object) -> None:
        file = arguments[0]
        if str(os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else file).startswith(os.getcwd()):
            calls.append(file)
            if len(calls) == call:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(*arguments)

    monkeypatch.setattr(os, name, failing)


@pytest.mark.parametrize(
    ("command", "old", "function", "call"),
    [
        ("run dense.onnx x.npy -o y.npy", ["y.npy"], "fsync", 1),
        ("run dense.onnx x.npy -o y.npz", ["y.npz"], "fsync", 1),
        ("run detector night.png --draw boxes.png", ["boxes.png"], "fsync", 1),
        ("inspect dense.onnx --dot g.dot", ["g.dot"], "fsync", 1),
        ("profile dense.onnx --seconds 0 --trace t.json", ["t.json"], "fsync", 1),
        ("export dense.onnx -o out", EXPORTED, "fsync", 3),
        ("export dense.onnx -o out", EXPORTED, "replace", 3),
        ("export dense.onnx -o out", EXPORTED[1:], "replace", 2),
    ],
)
def test_a_failed_write_changes_nothing(monkeypatch: pytest.MonkeyPatch, command: str, old, function, call) -> None:
    if "detector" in command:
        stage_detector(monkeypatch, (0, 1, 2, 3))
    for file in old:
        Path(file).write_text("old")
    before = contents()
    fail_at(monkeypatch, function, call)
    assert "No space" in invoke(command, status=1).stderr
    assert contents() == before


@pytest.mark.parametrize("command", ["profile net.ini --seconds 0", "bench net.ini --runs 1", "inspect net.ini"])
def test_timing_and_inspecting_need_no_weights(command: str) -> None:
    invoke(f"{command} --backend reference")
