"""`dunnock quantize`."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import dunnock
from tests.quantizer.models import error_between, model_bytes, node, normal
from tests.test_cli import invoke, report_of

IMAGES = normal(0, 6, 3, 8, 8)
QUANTIZE = "quantize --no-measure-speed -o out.onnx"


@pytest.fixture(autouse=True)
def files(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    nodes = [node("Conv", "x w", "[b]first"), node("Relu", "[b]first", "act"), node("Conv", "act v", "y")]
    weights = {"w": normal(1, 32, 3, 3, 3), "v": normal(2, 16, 32, 3, 3)}
    Path("conv.onnx").write_bytes(model_bytes(nodes, {"x": (1, 3, 8, 8)}, "y", weights))
    nodes = [node("Mul", "a gain", "scaled"), node("MatMul", "scaled w", "y")]
    Path("pair.onnx").write_bytes(model_bytes(nodes, {"a": ("n", 4), "gain": ()}, "y", {"w": normal(3, 4, 4)}))
    np.save("images.npy", IMAGES)
    np.savez("stacked.npz", x=IMAGES[:, None])
    np.save("rows.npy", normal(4, 5, 4))
    np.save("gain.npy", np.float32(2))
    np.savez("uneven.npz", a=normal(4, 5, 4), gain=normal(5, 3))
    np.save("doubles.npy", IMAGES.astype(np.float64))
    np.save("none.npy", IMAGES[:0])
    for index, file in enumerate(("photos/cats/1.png", "photos/cats/2.JPG", "photos/3.png")):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(index).integers(0, 256, (9, 11, 3), np.uint8)).save(file)
    Path("photos/._3.png").write_text("what macOS leaves beside a file")
    Path("photos/notes.txt").write_text("no sample")
    Path("bare").mkdir()


def test_the_saved_file_is_small_close_and_standard() -> None:
    printed = invoke(f"{QUANTIZE} conv.onnx images.npy").stdout
    assert all(text in printed for text in ("[b]first", "2 of 2 in 8 bits", "6 batch", "Saved to out.onnx"))
    assert Path("out.onnx").stat().st_size < 0.5 * Path("conv.onnx").stat().st_size
    small, inputs = dunnock.load("out.onnx"), {"x": IMAGES[:1]}
    assert 0 < error_between(small, dunnock.load("conv.onnx"), inputs) < 0.03
    options = onnxruntime.SessionOptions()
    # Its fused 8-bit kernels saturate on CPUs without VNNI.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (theirs,) = onnxruntime.InferenceSession("out.onnx", options).run(None, inputs)
    assert np.linalg.norm(small.compile().run(inputs)["y"] - theirs) < 0.005 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("arguments", "batches"),
    [
        ("conv.onnx stacked.npz x=images.npy", 12),
        ("conv.onnx photos --scaling 0..1", 3),
        ("conv.onnx photos/3.png images.npy --scaling 0..1", 7),
        ("pair.onnx a=rows.npy gain=gain.npy", 5),
        ("pair.onnx a=rows.npy gain=gain.npy --shape a=5,4", 1),
    ],
)
def test_forms_of_samples(arguments: str, batches: int) -> None:
    report = report_of(f"{QUANTIZE} {arguments}")
    assert (report["batches"], report["file_bytes"]) == (batches, Path("out.onnx").stat().st_size)
    assert {layer["reason"] for layer in report["layers"]} == {None}


def test_pictures_are_scaled_as_asked_and_the_limit_is_applied() -> None:
    printed = invoke(f"{QUANTIZE} conv.onnx photos --mean 10 --std 20 --max-error 1e-6").stdout
    assert all(text in printed for text in ("(pixel - 10) / 20", "0 of 2 in 8 bits", "unchanged"))


def test_a_quantised_file_is_not_quantised_again() -> None:
    invoke(f"{QUANTIZE} conv.onnx images.npy")
    assert "already quantised" in invoke("quantize out.onnx images.npy -o again.onnx", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "mentions"),
    [
        ("conv.onnx images.npy doubles.npy", ["doubles.npy", "batch 7", "float32"]),
        ("conv.onnx none.npy", ["no samples"]),
        ("conv.onnx bare", ["'bare'", "no pictures"]),
        ("conv.onnx absent.npz", ["absent.npz"]),
        ("conv.onnx images.npy --mean 3", ["no picture"]),
        ("conv.onnx images.npy --max-error 0", ["above 0"]),
        ("conv.onnx images.npy -o out.pt", [".onnx", ".tflite"]),
        ("conv.onnx images.npy -o conv.onnx", ["write over"]),
        ("conv.onnx images.npy -o absent/out.onnx", ["folder"]),
        ("pair.onnx uneven.npz", ["different numbers of samples"]),
        ("pair.onnx a=rows.npy", ["'gain' is missing"]),
        ("pair.onnx a=photos gain=gain.npy", ["3 for 'a'", "1 for 'gain'"]),
    ],
)
def test_bad_input_is_explained_and_nothing_is_written(arguments: str, mentions: list[str]) -> None:
    printed = invoke(f"{QUANTIZE} {arguments}", status=1).stderr
    assert [word for word in (*mentions, "To fix") if word not in printed] == []
    assert not Path("out.onnx").exists()
