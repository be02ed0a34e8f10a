"""`dunnock train`."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import dunnock
from benchmarks.folders import write_pattern_folders
from dunnock.cli.data.csv_files import read_table
from dunnock.train.checkpoints import read_checkpoint
from dunnock.train.engine import Engine
from dunnock.train.interrupts import STOPPING_SIGNALS, handling
from dunnock.train.nntrainer.run import Run
from tests.nntrainer.files import SMALL_INI, write_small
from tests.quantizer.models import model_bytes, node, normal
from tests.test_cli import invoke, report_of
from tests.tflite_saving.files import float_tensors
from tests.training.models import assert_same_weights, convolutional_bytes, dense_bytes, points, with_constants

X, LABELS = points(60)
NAMES = np.array(["wren", "[b]robin", "größe"])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dense.onnx").write_bytes(dense_bytes(1))
    Path("conv.onnx").write_bytes(convolutional_bytes(size=16))
    np.savez("points.npz", x=X.astype(float), y=LABELS)
    for file, labels in (("points.csv", LABELS), ("named.csv", NAMES[LABELS])):
        rows = (",".join([*map(repr, row.tolist()), str(label)]) for row, label in zip(X, labels))
        Path(file).write_text("\n".join(["a,b,c,d,kind", *rows]))


def test_an_archive_and_a_table_train_alike():
    for data in ("points.npz", "points.csv"):
        report = report_of(
            f"train dense.onnx {data} -o {data}.onnx --learning-rate 0.05 --schedule cosine --hold-out 0.2"
        )
        assert report["epochs"][report["kept_epoch"] - 1]["validation"]["accuracy"] > 0.9
    assert_same_weights(dunnock.load("points.npz.onnx"), dunnock.load("points.csv.onnx"))


def test_named_classes_get_a_head_and_a_file_of_labels():
    result = invoke("train dense.onnx named.csv --learning-rate 0.1 --validation named.csv --plot curves.png")
    assert "Epoch 5/5" in result.stderr
    names = Path("dense_tuned.labels.txt").read_text().splitlines()
    session = dunnock.load("dense_tuned.onnx").compile()
    guesses = [names[session.run({"x": row[None]})["logits"].argmax()] for row in X]
    assert np.mean(guesses == NAMES[LABELS]) > 0.9
    assert Image.open("curves.png").width > 500


def test_killed_and_resumed_it_ends_at_the_same_weights():
    write_pattern_folders(Path("data"), 8, 16)
    Path("data/dots/._0.png").write_text("left by macOS")
    options = "conv.onnx data --epochs 40 --batch-size 4 --adapters 2 --learning-rate 0.01 --dropout 0.1 --hold-out 0.2"
    options += " --scaling imagenet"
    report = report_of(f"train {options} -o whole.onnx")
    assert report["classes"] == ["checks", "dots", "stripes"]
    assert report["epochs"][-1]["loss"] < report["epochs"][0]["loss"] / 4
    command = f"train {options} -o resumed.onnx --checkpoint run --checkpoint-seconds 0"
    with subprocess.Popen([sys.executable, "-m", "dunnock", *command.split()], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (
            Path("run").exists() and read_checkpoint(Path("run")).progress["steps"] > 6
        ):
            time.sleep(0.002)
        process.kill()
    assert not Path("resumed.onnx").exists()
    assert report_of(command)["epochs"] == report["epochs"]
    assert_same_weights(dunnock.load("whole.onnx"), dunnock.load("resumed.onnx"))


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,cat\n300,0.25,dog\n",
        '\ufeffa,b,label\r\n"1.5", -2 ,"cat"\r\n\r\n3E2,.25,dog\r\n,,\r\n',
        "My birds;;\n\na;b;kind\n1,5;-2;cat\n300;0,25;dog",
        "Label\ta\tb\t\ncat\t1.5\t-2\t\ndog\t300\t0.25\t\n",
        "0,1,label\n1.5,-2,cat\n300,0.25,dog\n",
        "1,2,target\n1.5,-2,cat\n300,0.25,dog\n",
        "400,410,label\n1.5,-2,cat\n300,0.25,dog\n",
        "Class;400,5;410\ncat;1,5;-2\ndog;300;0,25\n",
    ],
)
def test_tables_as_people_save_them(text):
    Path("t.csv").write_bytes(text.encode())
    table = read_table(Path("t.csv"), 2, None)
    assert (table.features.tolist(), table.labels.tolist()) == ([[1.5, -2], [300, 0.25]], ["cat", "dog"])


@pytest.mark.parametrize(
    ("text", "label_column", "labels"),
    [
        ("5,2,3,target\n4,5,6,other\n7,8,9,target\n", None, ["target", "other", "target"]),
        ("a,b,c,kind\n5,2,3,target\n4,5,6,other\n", None, ["target", "other"]),
        ("400,410,420,target\n5,2,3,1\n4,5,6,0\n", None, [1, 0]),
        ("400,410,420,Kind\n5,2,3,cat\n4,5,6,cat\n", "kind", ["cat", "cat"]),
    ],
)
def test_a_header_of_numbers_is_told_from_a_first_sample(text, label_column, labels):
    Path("t.csv").write_text(text)
    assert read_table(Path("t.csv"), 3, label_column).labels.tolist() == labels


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"1,2,3,4,0\n1,2,,4,1\n1,2,3,4,0\n", "cell 3 on line 2"),
        (b"1,2,3,4,0\n1,2,n/a,4,1\n", "'n/a'"),
        (b"1,2,3,4,0\n1,2,3,1\n1,2,3,4,0\n", "line 2 of 't.csv' has 4 cell(s)"),
        (b"1,2,3,4,0\n1,2,3,4,1\n1,2,3,4,2\n1,2,3,4,?\n", "numbers and text"),
        (b"5,2,3,4,target\n4,5,6,7,other\n", "may be a header, or a sample of the class 'target'"),
        (b"40,41,42,43,kind\n1,2,3,4,cat\n5,6,7,8,cat\n", "may be a header"),
        (b"1,2,0\n1,2,1\n", "takes 4 numbers and a label"),
        (b"1,2,3,4,0\n1,2,3,4,3\n", "label 3.0 of sample 1"),
        ("1,2,3,4,0".encode("utf-16"), "UTF-8"),
        (b"", "no rows"),
    ],
)
def test_bad_tables(contents, message):
    Path("t.csv").write_bytes(contents)
    assert message in invoke("train dense.onnx t.csv", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dense.onnx", "no data"),
        ("dense.onnx missing", "does not exist"),
        ("conv.onnx .", "0 folder(s)"),
        ("conv.onnx points.npz", "must have the shape"),
        ("dense.onnx points.npz -o dense.onnx", "write over"),
        ("dense.onnx points.npz --plot curves.doc", ".png"),
        ("dense.onnx points.npz --memory-budget 10", "smallest budget"),
        ("dense.onnx points.npz --label-column z", "holds 'x', 'y'"),
        ("dense.onnx named.csv --loss mse", "names classes"),
        ("dense.onnx named.csv --validation points.csv", "not in the training data"),
    ],
)
def test_bad_arguments(arguments, message):
    assert message in invoke(f"train {arguments}", status=1).stderr


def test_it_says_what_it_trains():
    with_constants().save("scaled.onnx")
    lines = invoke("train scaled.onnx points.npz --epochs 1").stdout.splitlines()
    assert lines[:2] == ["Trains 15 numbers, in 'fc.weight', 'fc.bias'.", "Does not train 'shift'."]


def test_the_checkpoint_of_other_classes_is_refused():
    invoke("train dense.onnx named.csv --checkpoint run --epochs 1")
    assert report_of("train dense.onnx named.csv --checkpoint run --epochs 2")["resumed_after"] == "epoch 1"
    Path("other.csv").write_text(Path("named.csv").read_text().replace("wren", "yak"))
    assert "its classes was" in invoke("train dense.onnx other.csv --checkpoint run -o yak.onnx", status=1).stderr
    assert not Path("yak.onnx").exists()


@pytest.fixture
def signal_at(monkeypatch):
    """Sends this process a signal as it is about to take a step."""

    def arrange(number, steps):
        def step(engine, data):
            if engine.steps == steps and not sent:
                sent.append(os.kill(os.getpid(), number))
            return unpatched(engine, data)

        monkeypatch.setattr(Engine, "step", step)

    unpatched, sent = Engine.step, []
    with handling(dict.fromkeys(STOPPING_SIGNALS, signal.default_int_handler)):  # The runner may ignore them.
        yield arrange


@pytest.mark.parametrize("number", STOPPING_SIGNALS)
def test_a_stopped_run_leaves_its_best_model_and_goes_on_from_its_checkpoint(number, signal_at):
    command = "train dense.onnx named.csv --hold-out 0.2 --learning-rate 0.1"
    invoke(f"{command} --epochs 2 -o two.onnx")
    invoke(f"{command} -o out.onnx")
    finished = Path("out.onnx").read_bytes()
    signal_at(number, 6)
    said = invoke(f"{command} -o out.onnx", status=128 + number).stdout
    assert "after 16 samples of epoch 3" in said and "--checkpoint out_unfinished.safetensors" in said
    assert Path("out.onnx").read_bytes() == finished
    assert_same_weights(dunnock.load("out_unfinished.onnx"), dunnock.load("two.onnx"))
    assert Path("out_unfinished.labels.txt").read_bytes() == Path("out.labels.txt").read_bytes()
    assert "Resuming" in invoke(f"{command} -o resumed.onnx --checkpoint out_unfinished.safetensors").stderr
    assert_same_weights(dunnock.load("resumed.onnx"), dunnock.load("out.onnx"))


def test_a_stopped_ini_run_leaves_its_weights(signal_at):
    path = write_small(Path(), SMALL_INI)
    signal_at(signal.SIGTERM, 1)
    saved = json.loads(invoke(f"train {path} -o w.bin --json", status=128 + signal.SIGTERM).stdout)["saved"]
    assert saved == "w_unfinished.bin" and not Path("w.bin").exists()
    first, trained = (dunnock.load(path, weights=each).weights for each in ("random", saved))
    assert all(not np.array_equal(first[name], trained[name]) for name in first)


def test_an_ini_run_that_is_stopped_before_its_first_step_leaves_no_random_weights(signal_at, monkeypatch):
    monkeypatch.setattr(Run, "train", lambda *_: signal.raise_signal(signal.SIGTERM))
    invoke(f"train {write_small(Path())} -o w.bin", status=128 + signal.SIGTERM)
    assert not list(Path().glob("*.bin"))


def test_an_ini_run_that_is_stopped_while_it_validates_still_keeps_that_epoch_as_its_best(signal_at, monkeypatch):
    path = write_small(
        Path(), SMALL_INI.replace("[Model]", "[Model]\ncontinue_train = true\nsave_best_path = best.bin")
    )
    command = f"train {path} --validation train.dat --epochs 1 -o w.bin"
    with monkeypatch.context() as patch:
        patch.setattr(Run, "evaluate", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert "The same command goes on" in invoke(command, status=128 + signal.SIGTERM).stdout
    invoke(command)
    assert_same_weights(dunnock.load(path, weights="best.bin"), dunnock.load(path, weights="w.bin"))


def run_out_of_memory(data):
    raise MemoryError


@pytest.mark.parametrize("spoil", [lambda data: data | {"x": data["x"] * np.nan}, run_out_of_memory])
def test_a_run_that_fails_late_leaves_its_best_epoch(spoil, monkeypatch):
    command = "train dense.onnx points.npz --hold-out 0.2"
    invoke(f"{command} --epochs 2 -o two.onnx")
    step = Engine.step
    monkeypatch.setattr(
        Engine,
        "step",
        lambda engine, data: step(engine, spoil(data) if engine.steps == 7 else data),
    )
    assert "dense_tuned_unfinished.onnx" in invoke(command, status=1).stderr
    assert_same_weights(dunnock.load("dense_tuned_unfinished.onnx"), dunnock.load("two.onnx"))


def test_a_model_that_cannot_be_saved_is_refused_before_any_step(monkeypatch):
    monkeypatch.setattr("dunnock.formats.tflite.writer.drafting.LARGEST_FILE", 100)
    monkeypatch.setattr(Engine, "step", lambda *_: pytest.fail("it trained"))
    assert "2 GiB" in invoke("train dense.onnx points.npz -o tuned.tflite", status=1).stderr


@pytest.mark.parametrize(
    "arguments",
    ["--checkpoint points.npz", "--checkpoint dense.onnx", "--checkpoint o.onnx", "--checkpoint p.png --plot p.png"],
)
def test_no_file_that_it_reads_or_writes_is_written_over(arguments):
    said = invoke(f"train dense.onnx points.npz -o o.onnx {arguments}", status=1).stderr
    assert "would write over" in said or "name one file" in said


def test_the_tuned_model_knows_its_scaling():
    write_pattern_folders(Path("data"), 2, 16)
    invoke("train conv.onnx data --epochs 1 --mean 10 --std 70")
    (picture,) = report_of("run conv_tuned.onnx data/dots/0.png")["pictures"]
    assert (picture["mean"], picture["std"]) == ([10], [70])


def test_a_full_integer_tflite_file_comes_back_as_one():
    write_pattern_folders(Path("data"), 8, 16)
    invoke("quantize conv.onnx data --scaling 0..1 --ends uint8 --max-error 1 -o small.tflite")
    report = report_of("train small.tflite data --epochs 60 --learning-rate 0.02 --validation data")
    assert report["saved"] == "small_tuned.tflite"
    assert not float_tensors(Path("small_tuned.tflite").read_bytes())
    interpreter = Interpreter("small_tuned.tflite")
    interpreter.allocate_tensors()
    hits = []
    for file in Path("data").glob("*/*.png"):
        pixels = np.asarray(Image.open(file)).transpose(2, 0, 1)[None]
        hits.append(
            report["classes"][interpreter.get_signature_runner()(x=pixels)["logits"].argmax()] == file.parent.name
        )
    assert np.mean(hits) == report["epochs"][report["kept_epoch"] - 1]["validation"]["accuracy"] > 0.9
    assert (
        "stripes"
        in zipfile.ZipFile("small_tuned.tflite").read(zipfile.ZipFile("small_tuned.tflite").namelist()[0]).decode()
    )


def test_adapters_are_saved_apart_and_put_back():
    for name in ("apart.safetensors", "merged.onnx"):
        invoke(f"train dense.onnx points.npz --adapters 2 --swap swap -o {name}")
    invoke("convert dense.onnx --adapters apart.safetensors -o joined.onnx")
    assert_same_weights(dunnock.load("joined.onnx"), dunnock.load("merged.onnx"))
    assert "add --adapters" in invoke("train dense.onnx points.npz -o apart.safetensors", status=1).stderr


def test_an_open_picture_size_is_asked_for_and_a_head_can_be_per_pixel():
    nodes = [node("Conv", "x w", "c"), node("GlobalAveragePool", "c", "p"), node("Conv", "p v", "y")]
    weights = {"w": normal(0, 8, 3, 1, 1), "v": normal(1, 2, 8, 1, 1)}
    Path("open.onnx").write_bytes(model_bytes(nodes, {"x": ("n", 3, "h", "w")}, "y", weights))
    write_pattern_folders(Path("data"), 2, 16)
    Image.new("RGB", (20, 12)).save("data/dots/wide.png")
    assert "--shape x=1,3,224,224" in invoke("train open.onnx data --scaling 0..1", status=1).stderr
    invoke("train open.onnx data --scaling 0..1 --shape x=1,3,8,8")
    x = normal(2, 8, 3, 6, 6)
    np.savez("masks.npz", x=x, y=np.where(x[:, 2] > 1, -100, x[:, 0] > x[:, 1]))
    report = report_of(
        "train open.onnx masks.npz --head per-pixel --epochs 40 --learning-rate 0.1 --validation masks.npz"
    )
    assert report["epochs"][-1]["validation"]["accuracy"] > 0.95
