"""Training data and label files: each is read as it was meant, or refused."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dunnock
from dunnock.cli.classes import top_classes
from dunnock.cli.data.datasets import read_data
from dunnock.cli.data.labels import labels_text, read_labels

TEN = [f"{number} {name}" for number, name in enumerate("abcdefghij", 1)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def info(name, width, dtype=np.float32):
    return dunnock.TensorInfo(name=name, dtype=np.dtype(dtype), shape=(1, width))


class Unfitted:
    def __call__(self, name, picture):
        return picture

    def follows_pictures(self, name):
        return False


def read(file, width=2, dtype=np.float32, label=None, like=None):
    return read_data(Path(file), [info("x", width, dtype)], Unfitted(), label, like)


def read_csv(text, **options):
    Path("t.csv").write_text(text, encoding="utf-8")
    return read("t.csv", **options)


def samples(data):
    return [(np.asarray(inputs["x"]).tolist(), label.item()) for inputs, label in (data[i] for i in range(len(data)))]


def refused(message):
    return pytest.raises(dunnock.DunnockError, match=message)


@pytest.mark.parametrize(
    "names",
    [
        sorted(TEN),
        ["0 cat", "1 dog"],
        ["1: a", "1: b", "2,c"],
        ["n01440764 tench", "n01443537", "shark"],
        ["background", "cat, tame", "a: b"],
        [" cat", "cat", "cat ", "sea  lion", "sea\u00a0lion", "", "\t"],
        ["two\nlines", "two\rlines", "two\u2028lines", "nul\0here"],
        ["\ufeffcat", "größe", "猫", "🐈"],
        ['"cat"', "cat", '"', "back\\slash", "\\u0041"],
        [os.fsdecode(b"caf\xe9"), "caf\\udce9"],
    ],
)
def test_class_names_come_back_exactly(names):
    Path("labels.txt").write_bytes(labels_text(names))
    assert read_labels(Path("labels.txt")).for_classes(len(names)) == (dict(enumerate(names)), None)


def test_ordinary_class_names_are_written_bare():
    assert labels_text(["7", "größe", "sea lion", "20 km/h"]).decode() == "7\ngröße\nsea lion\n20 km/h\n"


def test_numbered_labels_in_the_order_of_a_folder_listing_are_refused():
    Path("labels.txt").write_text("\n".join(sorted(TEN)))
    with refused("sorted as text"):
        read_labels(Path("labels.txt"))


def test_labels_go_to_the_output_that_they_fit_line_for_line():
    Path("labels.txt").write_text("none\ncat\ndog\n")
    outputs = {"size": np.float32([[0.9, 0.1]]), "kind": np.float32([[0.1, 0.2, 0.7]])}
    infos = [info("size", 2), info("kind", 3)]
    (best,), _ = top_classes(infos, outputs, read_labels(Path("labels.txt")), 1, None, {})
    assert best["label"] == "dog"


@pytest.mark.parametrize(
    "text",
    [
        "a;b;kind\n1,125;950;0\n0,5;2;1\n",
        "a\tb\tkind\n1.125\t950\t0\n0.5\t2\t1\n",
        'a,b,kind\n"1,125",950,0\n"0,5",2,1\n',
        "# label,a,b\n0,1.125,950\n1,0.5,2\n",
        "Birds,,\n1.125,950,0\n0.5,2,1\n",
        "1.0\na;b;label\n1,125;950;0\n0,5;2;1\n",
        "a,b,\n1.125,950,0\n0.5,2,1\n",
        "Birds\nSpring\n\nlabel,a,b\n0,1.125,950\nlabel,a,b\n1,0.5,2\n",
    ],
)
def test_csv_files_that_have_one_reading(text):
    assert samples(read_csv(text)) == [([1.125, 950], 0), ([0.5, 2], 1)]


def test_a_sample_that_counts_from_0_is_no_second_header():
    assert samples(read_csv("label,a,b,c\n0,1,2,3\n", width=3)) == [([1, 2, 3], 0)]
    assert samples(read_csv("0,1,2,3\n0,1,2,3\n", width=3)) == [([0, 1, 2], 3)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,a,b\nkg,cm,s\n1,2,3\n", "line 2 .* 'cm'"),
        ("label,a,\nkg,cm,s\n1,2,3\n", "line 2 .* 'cm'"),
        ("label,a,b\n0,NA,NA\n1,2,3\n", "line 2 .* 'NA'"),
        ("label,a,b\n0,,\n1,2,3\n", "line 2 .* ''"),
        ("NA,NA,cat\n1,2,cat\n3,4,dog\n", "line 1 .* 'NA'"),
        ("a,label\n1,2,3\n", "line 1 .* 2 cell"),
        ("a,b,c,label\n1,2,3\n", "line 1 .* 4 cell"),
        ("15\t1,200\t0\n25\t950\t1\n", "line 1 .* '1,200'.* thousands"),
        ("15\t1.200\t0\n25\t950\t1\n", "line 1 .* '1.200'.* thousands"),
        ("15;1;1.200\n25;2;950\n", "line 1 .* '1.200'.* thousands"),
        ('15,"1,200",0\n25,950,1\n', "line 1 .* '1,200'.* thousands"),
        ("0.5;1,200;0\n25;950;1\n", "thousands"),
        ("0,5;1.200;0\n25;950;1\n", "thousands"),
        ("class,a,target\n1,2,3\n", "more than one column"),
        (",a,b\n0,2,3\n", "more than one column"),
        ("40,41,kind\n1,2,cat\n3,4,cat\n5,6,dog\n", "may be a header"),
        ("1,2,0\n1,2,NA\n1,2,NA\n", "numbers and text"),
        ("label,a,b\ncat,1,2\ndog,3,4\nTotal,4,6\n", "last row .* totals"),
        ('a,b,label\n1,2,"cat\n3,4,dog\n', "not closed"),
        ("1,1e39,0\n", "'1e39'"),
        ("1,2,1e39\n", "'1e39'"),
        (",,cat\n1,2,cat\n3,4,dog\n", "line 1 .* ''"),
        ("low,high,cat\n1,2,cat\n3,4,dog\n", "may be a header"),
        ("low,high,0\n1,2,0\n3,4,1\n", "line 1 .* 'low'"),
        ("7,,\n1,2,0\n3,4,1\n", "line 1 .* ''"),
        ("0,1,y\n2,3,n\n4,5,y\n", "may be a header"),
    ],
)
def test_csv_files_that_have_two_readings_or_none(text, message):
    with refused(message):
        read_csv(text)


def test_a_csv_file_is_not_held_as_text():
    Path("t.csv").write_text(("10," * 100 + "1\n") * 500)
    tracemalloc.start()
    data = read("t.csv", width=100)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(data) == 500
    assert peak < 3 * 500 * 100 * np.float32().nbytes


@pytest.mark.parametrize(
    ("label", "text"),
    [
        (None, "B,A,kind\n2,1,0\n"),
        (None, "kind,b,a\n0,2,1\n"),
        (None, "b,label,a\n2,0,1\n"),
        ("3", "kind,a,b\n0,1,2\n"),
        (None, "1,2,0\n"),
    ],
)
def test_validation_columns_are_matched_by_title(label, text):
    training = read_csv("a,b,kind\n5,6,1\n", label=label).numbered(None)
    assert samples(read_csv(text, label=label, like=training)) == [([1, 2], 0)]


@pytest.mark.parametrize(
    ("text", "message"), [("label,a,c\n0,1,2\n", "'c' where the training data has 'b'"), ("0,1,2\n", "no header")]
)
def test_validation_columns_that_cannot_be_matched(text, message):
    training = read_csv("label,a,b\n1,5,6\n")
    with refused(message):
        read_csv(text, like=training)


@pytest.mark.parametrize("labels", [["größe", "cat"], [["größe"], ["cat"]], ["größe".encode(), b"cat"]])
def test_names_in_an_archive(labels):
    np.savez("d.npz", x=np.eye(2), y=labels)
    data = read("d.npz")
    assert data.class_names() == ["cat", "größe"]
    assert samples(data.numbered(data.class_names())) == [([1, 0], 1), ([0, 1], 0)]


def test_validation_labels_of_another_kind():
    assert read_csv("1,2,10\n3,4,2\n").numbered(["2", "10"]).labels.tolist() == [1, 0]
    with refused("names its classes"):
        read_csv("1,2,cat\n3,4,dog\n").numbered(None)


@pytest.mark.parametrize(
    ("arrays", "dtype", "message"),
    [
        ({"x": [[1, 1e39]], "y": [0]}, np.float32, "cannot hold, such as 1e"),
        ({"x": [[1, 70000]], "y": [0]}, np.float16, "cannot hold, such as 70000"),
        ({"x": [[1, 0.5]], "y": [0]}, np.int8, "cannot hold, such as 0.5"),
        ({"x": [[1, 2]], "y": [np.nan]}, np.float32, "label nan"),
        ({"x": [[1, 2]], "y": [["a", "b"]]}, np.float32, "one name for each"),
        ({"x": [[1, 2]], "y": np.array(["a"], object)}, np.float32, "Object arrays"),
        ({"x": [[1, 2]], "y": [0], "target": [1]}, np.float32, "'y' or 'target'"),
    ],
)
def test_bad_archives(arrays, dtype, message):
    np.savez("d.npz", **arrays)
    with refused(message):
        read("d.npz", dtype=dtype)


def write_pictures(*files):
    for file in files:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(file, "JPEG")


def test_no_picture_in_a_class_folder_is_passed_over():
    write_pictures(
        "d/a/1.JPE", "d/a/download", "d/b/2.jpg_large", "d/b/old.jpg/3.jpg", "more/4.jpg", "d/b/.cache/5.jpg"
    )
    Path("d/b/linked").symlink_to("../../more")
    Path("d/b/loop").symlink_to("..")
    Path("d/a/notes.txt").write_text("Pictures of a")
    write_pictures("d/b/old.jpg/3.CR2")
    found = ["d/a/1.JPE", "d/a/download", "d/b/2.jpg_large", "d/b/linked/4.jpg", "d/b/old.jpg/3.jpg"]
    assert samples(read("d")) == [(file, file[2]) for file in found]


@pytest.mark.parametrize("name", ["3.jpg", "3.jxl"])
def test_a_picture_that_does_not_open_is_found_before_training(name):
    write_pictures("d/a/1.jpg", "d/b/2.jpg")
    Path("d/b", name).write_bytes(Path("d/a/1.jpg").read_bytes()[:-10])
    with refused(name):
        read("d")


def test_train_and_val_are_not_classes():
    write_pictures("d/train/a/1.jpg", "d/train/b/1.jpg", "d/val/a/1.jpg")
    with refused("--validation"):
        read("d")
