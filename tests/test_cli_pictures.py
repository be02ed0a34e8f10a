"""`dunnock run` on pictures, with labels."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from PIL import Image

import dunnock
from dunnock.cli.data.labels import read_labels
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.types import FLOAT32, TensorType
from dunnock.ir.values import constant
from dunnock.ops.composites.detection import DetectionPostProcess, split_detections
from dunnock.ops.primitives.sources import Input
from tests.test_cli import floats, invoke, report_of, write_model

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
ORANGE = (250, 120, 10)


@pytest.fixture(autouse=True)
def files(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("noise.png")
    Image.new("RGB", (30, 20), ORANGE).save("orange.png")
    Path("colors.txt").write_text("red\ngreen\nblue\n")
    means = [helper.make_node("ReduceMean", ["x"], ["y"], axes=[1, 2], keepdims=0)]
    write_model("colors.onnx", means, [floats("x", "batch", 8, 8, 3)], [floats("y", "batch", 3)])


def stage(monkeypatch: pytest.MonkeyPatch, x: TensorType, outputs=lambda x: {"y": x}) -> None:
    """Makes the commands load this model, whatever file they name. By default it gives its input back."""
    source = Input("x", x)()
    model = dunnock.Model(Module(Graph({"x": source}, outputs(source)), {}, {}))
    monkeypatch.setattr("dunnock.cli.opening.load_for", lambda *_: model)


def fed(arguments: str) -> np.ndarray:
    invoke(f"run staged {arguments} -o y.npy --backend reference")
    return np.load("y.npy")


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 4, 6, 3), PIXELS[None]),
        ((1, 3, 4, 6), PIXELS.transpose(2, 0, 1)[None]),
        ((2, 4, 6, 3), np.stack([PIXELS] * 2)),
        ((3, 4, 6), PIXELS.transpose(2, 0, 1)),
        ((1, 9, 5, 3), np.asarray(Image.fromarray(PIXELS).resize((5, 9), Image.Resampling.BILINEAR))[None]),
        ((1, 4, 6, 1), np.asarray(Image.fromarray(PIXELS).convert("L"))[None, ..., None]),
        ((1, 4, 6), np.asarray(Image.fromarray(PIXELS).convert("L"))[None]),
    ],
)
def test_a_picture_takes_the_inputs_layout(monkeypatch: pytest.MonkeyPatch, shape: tuple, expected: np.ndarray) -> None:
    stage(monkeypatch, TensorType(np.dtype(np.uint8), shape))
    np.testing.assert_array_equal(fed("noise.png"), expected, strict=True)


def test_dynamic_sizes_come_from_the_shape_option_or_the_picture() -> None:
    ends = [floats("x", "n", 3, "h", "w")], [floats("y", "n", 3, "h", "w")]
    write_model("any.onnx", [helper.make_node("Neg", ["x"], ["y"])], *ends)
    assert report_of("run any.onnx orange.png --std 1")["outputs"][0]["shape"] == [1, 3, 20, 30]
    assert report_of("run any.onnx x=orange.png --shape x=1,3,5,7 --std 1")["outputs"][0]["shape"] == [1, 3, 5, 7]


STORED = dunnock.Quantization(scale=0.02, zero_point=-14)
IMAGENET = (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


@pytest.mark.parametrize(
    ("dtype", "quantization", "options", "expected"),
    [
        (np.float32, None, "--scaling -1..1", PIXELS / 127.5 - 1),
        (np.float32, None, "--std 255", PIXELS / 255),
        (np.float32, None, "--mean 0 --std 1", PIXELS),
        (np.float32, None, "--mean 1,2,3 --std 2", (PIXELS - np.float32([1, 2, 3])) / 2),
        (np.float32, None, "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225", IMAGENET),
        (np.int8, STORED, "", PIXELS - 128.0),
        (np.int8, STORED, "--mean 100 --std 70", np.rint((PIXELS - 100.0) / 70 / 0.02) - 14),
    ],
)
def test_scaling(monkeypatch: pytest.MonkeyPatch, dtype, quantization, options: str, expected: np.ndarray) -> None:
    stage(monkeypatch, TensorType(np.dtype(dtype), (1, 4, 6, 3), quantization))
    np.testing.assert_allclose(fed(f"noise.png {options}")[0], expected, atol=1e-6, rtol=1e-6)


def test_the_scaling_is_stated_and_so_is_clipping(monkeypatch: pytest.MonkeyPatch) -> None:
    stage(monkeypatch, TensorType(FLOAT32, (1, 3, 4, 6)))
    np.testing.assert_allclose(fed("noise.png --scaling imagenet")[0], IMAGENET.transpose(2, 0, 1), atol=1e-6)
    printed = invoke("run staged noise.png --scaling imagenet").stdout
    assert "(pixel - [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]" in printed
    stage(monkeypatch, TensorType(np.dtype(np.int8), (1, 4, 6, 3), STORED))
    assert "were clipped" in invoke("run staged noise.png --std 1").stdout
    assert "scale 0.02, zero point -14" in invoke("inspect staged").stdout


def test_pictures_are_read_as_a_viewer_shows_them(monkeypatch: pytest.MonkeyPatch) -> None:
    stage(monkeypatch, TensorType(np.dtype(np.uint8), (4, 6, 3)))
    picture, grey = Image.fromarray(PIXELS), np.repeat(PIXELS[..., :1], 3, axis=2)
    is_opaque = PIXELS[..., :1] > 99
    Image.fromarray(np.dstack([PIXELS, is_opaque * np.uint8(255)])).save("alpha.png")
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(PIXELS[..., 0]).save("grey.BMP")
    picture.quantize(24).save("palette.png")
    picture.convert("CMYK").save("print.tiff")
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    expected = {"alpha.png": np.where(is_opaque, PIXELS, 255), "deep.png": grey, "grey.BMP": grey}
    for file, pixels in (expected | dict.fromkeys(("palette.png", "print.tiff", "turned.png"), PIXELS)).items():
        np.testing.assert_array_equal(fed(file), pixels, err_msg=file)


def test_logits_get_a_softmax_and_probabilities_do_not() -> None:
    powers = np.exp(np.array(ORANGE) / 127.5 - 1)
    for options, scores in (("--scaling -1..1", powers / powers.sum()), ("--std 255", np.array(ORANGE) / 255)):
        classes = report_of(f"run colors.onnx orange.png --labels colors.txt --top 2 {options}")["classes"]
        assert [(entry["index"], entry["label"]) for entry in classes] == [(0, "red"), (1, "green")]
        assert [entry["score"] for entry in classes] == pytest.approx(scores[:2], rel=1e-5)


def test_quantised_scores_are_read_as_real_numbers_for_each_sample(monkeypatch: pytest.MonkeyPatch) -> None:
    stage(monkeypatch, TensorType(np.dtype(np.int8), (2, 3), dunnock.Quantization(scale=1 / 256, zero_point=-128)))
    np.save("scores.npy", np.int8([[-128, 64, -64], [0, -128, 0]]))
    classes = report_of("run staged scores.npy --labels colors.txt")["classes"]
    expected = [(0, "green", 0.75), (0, "blue", 0.25), (1, "red", 0.5), (1, "blue", 0.5)]
    assert [(entry["sample"], entry["label"], entry["score"]) for entry in classes] == expected


def test_labels_are_plain_text() -> None:
    Path("odd.txt").write_text("[bold]café[/bold] \x1b[2J\n[/oops]\n:smile:", encoding="utf-8")
    printed = invoke("run colors.onnx orange.png --labels odd.txt --std 1").stdout
    assert all(label in printed for label in (r"[bold]café[/bold] \x1b[2J", "[/oops]", ":smile:"))
    command = [sys.executable, "-m", "dunnock", "run", "colors.onnx", "orange.png", "--labels=odd.txt", "--std=1"]
    assert rb"caf\xe9" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffcat\r\nsea\u00a0lion \r\ndog\r\n\r\n", ["cat", "sea lion", "dog"]),
        ("cat\n\ndog", ["cat", "", "dog"]),
        ("0 cat\n1\tsea lion\n2: dog\n", ["cat", "sea lion", "dog"]),
        ("1. cat\n2. sea lion\n3. dog\n", ["cat", "sea lion", "dog"]),
        ("2,dog\n0,cat\n", ["cat", None, "dog"]),
        ("n01440764 tench, Tinca\nn01443537 goldfish\nn01484850 shark", ["tench, Tinca", "goldfish", "shark"]),
        ("???\ncat\nsea lion\ndog", ["cat", "sea lion", "dog"]),
        ("0\n1\n2", ["0", "1", "2"]),
        ("20 km/h\n30 km/h\n50 km/h", ["20 km/h", "30 km/h", "50 km/h"]),
        ("1 star\n2 stars\n3 stars", ["1 star", "2 stars", "3 stars"]),
    ],
)
def test_label_files_as_people_save_them(text: str, expected: list[str | None]) -> None:
    Path("labels.txt").write_bytes(text.encode())
    names, _ = read_labels(Path("labels.txt")).for_classes(3)
    assert [names.get(index) for index in range(3)] == expected


@pytest.mark.parametrize(("lines", "classes", "label"), [(1001, 1000, "line 8"), (1000, 1001, "line 6")])
def test_imagenets_background_line(lines: int, classes: int, label: str) -> None:
    Path("labels.txt").write_text("".join(f"line {index}\n" for index in range(lines)))
    names, note = read_labels(Path("labels.txt")).for_classes(classes)
    assert (names[7], len(names), note is None) == (label, classes, False)


def stage_detector(monkeypatch: pytest.MonkeyPatch, order: tuple[int, ...]) -> None:
    anchors = constant([[0.5, 0.25, 0.4, 0.3], [0.8, 0.8, 0.2, 0.2]], FLOAT32)
    op = DetectionPostProcess(
        class_count=3,
        max_detections=4,
        classes_per_detection=1,
        detections_per_class=4,
        suppresses_by_class=False,
        score_threshold=0.1,
        iou_threshold=0.5,
        scales=(1, 1, 1, 1),
    )
    scores = constant([[[0, 0, 1], [0.3, 0, 0]]], FLOAT32)
    parts = split_detections(op(constant(np.zeros((1, 2, 4), FLOAT32)), scores, anchors))
    pixels = TensorType(np.dtype(np.uint8), (1, 8, 8, 3))
    stage(monkeypatch, pixels, lambda _: {f"o{n}": parts[i] for n, i in enumerate(order)})


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1)])
def test_detections_are_listed_and_drawn(monkeypatch: pytest.MonkeyPatch, order: tuple[int, ...]) -> None:
    stage_detector(monkeypatch, order)
    Image.new("RGB", (201, 101), "black").save("night.png")
    (found,) = report_of("run staged night.png --labels colors.txt --draw out.png")["detections"]
    assert (found["label"], found["score"]) == ("blue", 1)
    assert found["box"] == pytest.approx({"top": 0.3, "left": 0.1, "bottom": 0.7, "right": 0.4})
    is_drawn = np.asarray(Image.open("out.png")).any(axis=2)
    assert np.flatnonzero(is_drawn[50])[[0, -1]].tolist() == pytest.approx([20, 80], abs=1)
    assert is_drawn[69, 50] and is_drawn[15:29, 20:60].any() and not is_drawn[50, 50] and not is_drawn[72:].any()
    assert len(report_of("run staged night.png --min-score 0")["detections"]) == 2
    assert "write over" in invoke("run staged night.png --draw night.png", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "mentions"),
    [
        ("absent.png", ["absent.png", "No such file"]),
        ("short.png", ["short.png"]),
        ("float.tiff", ["float.tiff", "32-bit"]),
        ("orange.png --labels absent.txt", ["absent.txt"]),
        ("orange.png --labels four.txt --std 1", ["4 label", "3 classes"]),
        ("orange.png --labels wide.txt", ["wide.txt", "UTF-8"]),
        ("orange.png --labels twice.txt", ["numbered 1"]),
        ("orange.png --mean 1,2", ["--mean", "'1,2'"]),
        ("orange.png --std 0", ["--std"]),
        ("orange.png --top 0", ["--top"]),
        ("orange.png --draw out.png --std 1", ["--draw", "detector"]),
        ("orange.png --shape x=1,8,8,5", ["not a picture"]),
        ("orange.png --signature serve", ["signature"]),
        ("zeros.npy --mean 3", ["no picture"]),
        ("nan.npy --labels colors.txt", ["NaN"]),
    ],
)
def test_bad_input_is_explained(arguments: str, mentions: list[str]) -> None:
    Path("short.png").write_bytes(Path("noise.png").read_bytes()[:60])
    Image.new("F", (4, 4), 0.5).save("float.tiff")
    Path("four.txt").write_text("a\nb\nc\nd")
    Path("twice.txt").write_text("0 a\n1 b\n1 c")
    Path("wide.txt").write_text("a\nb\nc", encoding="utf-16")
    np.save("zeros.npy", np.zeros((1, 8, 8, 3), np.float32))
    np.save("nan.npy", np.full((1, 8, 8, 3), np.nan, np.float32))
    printed = invoke(f"run colors.onnx {arguments}", status=1).stderr
    assert [word for word in (*mentions, "To fix") if word not in printed] == []
