"""Where a picture's scaling comes from, and how it gets into the models that we write."""

import json
import re
import shutil
from pathlib import Path

import flatbuffers
import huggingface_hub
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from onnx import helper
from PIL import Image

import dunnock
from dunnock.api.model import module_of
from dunnock.ir.types import TensorType
from tests.test_cli import floats, invoke, report_of, write_model
from tests.test_cli_pictures import IMAGENET, PIXELS, stage
from tests.test_real_models import RECORDINGS, STORED_MODELS
from tests.tflite_import.files import Operator, Subgraph, Tensor, build, pack

SHAPE = (1, *PIXELS.shape)
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TORCHVISION = {"do_normalize": True, "image_mean": MEAN, "image_std": STD}


@pytest.fixture(autouse=True)
def files(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("noise.png")
    write_model("echo.onnx", [helper.make_node("Identity", ["x"], ["y"])], [floats("x", *SHAPE)], [floats("y", *SHAPE)])


def fed(model: str, options: str = "") -> np.ndarray:
    """What a model that gives its input back was given."""
    invoke(f"run {model} noise.png {options} -o y.npy --backend reference")
    return np.load("y.npy")[0]


def assert_fed(model: str, expected: np.ndarray, options: str = "") -> None:
    np.testing.assert_allclose(fed(model, options), expected, atol=1e-5, rtol=1e-6)


def refusal(model: str, options: str = "") -> str:
    return invoke(f"run {model} noise.png {options}", status=1).stderr


def configure(config: object, folder: str = ".") -> None:
    Path(folder, "preprocessor_config.json").write_text(json.dumps(config))


def test_a_float_input_that_does_not_tell_is_refused_with_options_to_paste() -> None:
    expected = {
        "imagenet": IMAGENET,
        "0..1": PIXELS / 255,
        "-1..1": PIXELS / 127.5 - 1,
        "0..255": PIXELS,
        "clip": (PIXELS / 255 - [0.48145466, 0.4578275, 0.40821073]) / [0.26862954, 0.26130258, 0.27577711],
        "caffe": PIXELS[..., ::-1] - [103.939, 116.779, 123.68],
    }
    offers = re.findall(r"--scaling (\S+) +(?:or  (--mean \S+ --std \S+))?", refusal("echo.onnx"))
    assert [name for name, _ in offers] == list(expected)
    for name, numbers in offers:
        for options in filter(None, (f"--scaling {name}", numbers)):
            assert_fed("echo.onnx", expected[name], options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--scaling imagenet --std 2", "cannot go with"),
        ("--scaling torch", "--scaling imagenet"),
        ("--mean 0.5 --std 255", "mix numbers"),
        ("--mean 127.5 --std 0.5", "mix numbers"),
        ("--mean 127.5 --std 0.0078125", "--std 128"),
        ("--mean 0 --std 0.00392156863", "--std 255"),
    ],
)
def test_options_that_can_be_read_two_ways_are_refused(options: str, cause: str) -> None:
    assert cause in refusal("echo.onnx", options)


def test_options_win_but_must_not_leave_half_of_a_stated_scaling_open() -> None:
    configure(TORCHVISION | {"do_flip_channel_order": True})
    assert_fed("echo.onnx", PIXELS[..., ::-1] / 255, "--mean 0 --std 255")
    assert "--mean is left out" in refusal("echo.onnx", "--std 255")
    assert "--std is left out" in refusal("echo.onnx", "--mean 100")


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point", "real"),
    [
        (np.uint8, 1 / 128, 128, PIXELS / 128 - 1),
        (np.uint8, 1 / 127.5, 128, (PIXELS - 128.0) / 127.5),
        (np.int8, 1 / 255, -128, PIXELS / 255),
        (np.int8, 0.018658448, -14, IMAGENET),
        (np.uint8, 0.018658448, 114, IMAGENET),
        (np.int8, 2.64 / 127, 0, IMAGENET),
        (np.int8, 255 / 127, 0, PIXELS),
    ],
)
def test_an_8_bit_input_tells_by_its_range(monkeypatch: pytest.MonkeyPatch, dtype, scale, zero_point, real) -> None:
    stage(monkeypatch, TensorType(np.dtype(dtype), SHAPE, dunnock.Quantization(scale=scale, zero_point=zero_point)))
    np.testing.assert_allclose(fed("staged"), real / scale + zero_point, atol=0.51)


@pytest.mark.parametrize(("dtype", "scale"), [(np.int8, 1 / 127), (np.int16, 1 / 32767)])
def test_a_symmetric_range_of_1_does_not_tell(monkeypatch: pytest.MonkeyPatch, dtype, scale: float) -> None:
    stage(monkeypatch, TensorType(np.dtype(dtype), SHAPE, dunnock.Quantization(scale=scale)))
    assert "does not tell" in refusal("staged")
    np.testing.assert_allclose(fed("staged", "--scaling 0..1"), PIXELS / 255 / scale, atol=0.51)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (TORCHVISION, IMAGENET),
        (TORCHVISION | {"do_normalize": False, "do_center_crop": True}, PIXELS / 255),
        (TORCHVISION | {"do_rescale": False}, (PIXELS - MEAN) / STD),
        ({"rescale_factor": 0.01, "image_mean": 0.5, "image_std": 2}, (PIXELS * 0.01 - 0.5) / 2),
        ({"do_rescale": False, "do_normalize": False}, PIXELS),
        ({"do_flip_channels": True, "feature_extractor_type": "MobileViTFeatureExtractor"}, PIXELS[..., ::-1] / 255),
        ({"image_processor_type": "MobileViTImageProcessor"}, PIXELS[..., ::-1] / 255),
        (TORCHVISION | {"do_flip_channel_order": True}, IMAGENET[..., ::-1]),
        (TORCHVISION | {"include_top": True, "rescale_offset": True}, (PIXELS / 255 - 1 - MEAN) / STD / STD),
    ],
)
def test_a_preprocessor_config_is_followed(config: dict, expected: np.ndarray) -> None:
    configure(config)
    assert_fed("echo.onnx", expected)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (TORCHVISION | {"do_color_quantize": True}, "do_color_quantize"),
        (TORCHVISION | {"channel_order": "BGR"}, "channel_order"),
        (TORCHVISION | {"image_processor_type": "PPLCNetImageProcessor"}, "steps of its own"),
        (TORCHVISION | {"do_rescale": "false"}, "do_rescale"),
        (TORCHVISION | {"image_std": [1, 0, 1]}, "above 0"),
        (TORCHVISION | {"image_mean": [0, 0, 0, 0]}, "one number or three"),
        ({"do_normalize": True}, "image_mean"),
        ({"do_rescale": True, "image_processor_type": "ViTImageProcessor"}, "whether to normalise"),
        ({"do_normalize": False, "sampling_rate": 16000}, "state no scaling"),
        ([1], "no JSON object"),
    ],
)
def test_a_config_that_cannot_be_followed_refuses_only_unscaled_pictures(config: object, cause: str) -> None:
    configure(config)
    assert cause in refusal("echo.onnx")
    assert_fed("echo.onnx", PIXELS / 255, "--scaling 0..1")


def test_the_config_may_stand_above_a_folder_named_onnx(monkeypatch: pytest.MonkeyPatch) -> None:
    for folder in ("repo/onnx", "repo/other"):
        Path(folder).mkdir(parents=True)
        shutil.copy("echo.onnx", folder)
    configure(TORCHVISION, "repo")
    assert_fed("repo/onnx/echo.onnx", IMAGENET)
    assert "does not tell" in refusal("repo/other/echo.onnx")

    def download(repository: str, file: str, **_) -> str:
        return shutil.copy(Path(repository.removeprefix("owner/"), file), f"blob_{Path(file).name}")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_fed("hf://owner/repo/onnx/echo.onnx", IMAGENET)


def normalizing(*scalings: tuple[list[float], list[float]]) -> bytes:
    """TFLite metadata for a subgraph with one input for each mean and std."""
    builder = flatbuffers.Builder()

    def table(fields: dict[int, int], kind: int = 0) -> int:
        builder.StartObject(8)
        builder.PrependUint8Slot(0, kind, 0)
        for place, offset in fields.items():
            builder.PrependUOffsetTRelativeSlot(place, offset, 0)
        return builder.EndObject()

    def vector(*tables: int) -> int:
        builder.StartVector(4, len(tables), 4)
        for offset in reversed(tables):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    units = (table(dict(enumerate(builder.CreateNumpyVector(np.float32(x)) for x in pair))) for pair in scalings)
    tensors = [table({4: vector(table({1: each}, kind=1))}) for each in units]
    builder.Finish(table({3: vector(table({2: vector(*tensors)}))}), b"M001")
    return bytes(builder.Output())


def write_tflite(model: schema.ModelT, metadata: bytes) -> None:
    model.metadata = [schema.MetadataT("TFLITE_METADATA", len(model.buffers))]
    model.buffers.append(schema.BufferT(data=np.frombuffer(metadata, np.uint8)))
    Path("m.tflite").write_bytes(pack(model))


def echo(**typed: object) -> schema.ModelT:
    x, y = Tensor(SHAPE, **typed), Tensor(SHAPE, **typed)
    window = schema.Pool2DOptionsT(strideW=1, strideH=1, filterWidth=1, filterHeight=1)
    return build(Subgraph([x], [Operator("MAX_POOL_2D", [x], [y], window)], [y]))


@pytest.mark.parametrize(
    ("typed", "scaling", "expected"),
    [
        ({}, ([1, 2, 3], [4]), (PIXELS - [1, 2, 3]) / 4),
        ({"dtype": np.int8, "scale": 1 / 127}, ([0], [255]), np.rint(PIXELS / 255 * 127)),
        ({"dtype": np.uint8, "scale": 1 / 128, "zero_point": 128}, ([127.5], [127.5]), PIXELS),
        ({"dtype": np.uint8, "scale": 1 / 128, "zero_point": 128}, ([0], [1]), PIXELS),
        ({"dtype": np.uint8, "scale": 1 / 255}, ([0], [0]), PIXELS),
        ({"dtype": np.uint8}, ([127.5], [127.5]), PIXELS),
    ],
)
def test_tflite_metadata_is_followed_where_it_fits_the_input(typed: dict, scaling: tuple, expected: np.ndarray) -> None:
    write_tflite(echo(**typed), normalizing(scaling))
    assert_fed("m.tflite", expected)
    dunnock.load("m.tflite").save("saved.onnx")
    assert_fed("saved.onnx", expected)


def test_each_input_of_a_signature_has_its_own_scaling() -> None:
    a, b, y = (Tensor(SHAPE) for _ in range(3))
    graph = Subgraph([a, b], [Operator("SUB", [a, b], [y])], [y])
    model = build(graph, signatures={"pair": (0, {"right": b, "left": a}, {"y": y})})
    write_tflite(model, normalizing(([0], [2]), ([10], [5])))
    invoke("run m.tflite left=noise.png right=noise.png --signature pair -o y.npy --backend reference")
    np.testing.assert_allclose(np.load("y.npy")[0], PIXELS / 2 - (PIXELS - 10.0) / 5, atol=1e-5)


def test_damaged_metadata_refuses_only_unscaled_pictures() -> None:
    whole = normalizing(([1], [2]))
    for length in range(0, len(whole), 12):
        write_tflite(echo(), whole[:length])
        assert "TFLite metadata" in refusal("m.tflite")
    assert_fed("m.tflite", PIXELS, "--scaling 0..255")
    model = onnx.load("echo.onnx")
    helper.set_model_props(model, {"dunnock.input_scaling": '{"x": {"mean": "1"}}'})
    onnx.save(model, "echo.onnx")
    assert "damaged" in refusal("echo.onnx")


def test_a_saved_model_keeps_its_scaling_beside_another_config() -> None:
    configure(TORCHVISION)
    dunnock.load("echo.onnx").save("saved.onnx")
    configure({"do_normalize": False})
    assert_fed("saved.onnx", IMAGENET)


def test_quantize_records_the_scaling_or_refuses_at_once(monkeypatch: pytest.MonkeyPatch) -> None:
    weights = np.random.default_rng(0).standard_normal((3, 8), np.float32)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    write_model("dense.onnx", nodes, [floats("x", *SHAPE)], [floats("y", *SHAPE[:3], 8)], w=weights)
    invoke("quantize dense.onnx noise.png --scaling caffe -o small.onnx --no-measure-speed")
    expected = (PIXELS[..., ::-1] - [103.939, 116.779, 123.68]) @ weights
    assert np.linalg.norm(fed("small.onnx") - expected) < 0.03 * np.linalg.norm(expected)

    np.save("first.npy", np.zeros(SHAPE, np.float32))
    monkeypatch.setattr(dunnock, "quantize", lambda *_, **__: pytest.fail("the work began"))
    assert "--scaling imagenet" in invoke("quantize dense.onnx first.npy noise.png -o q.onnx", status=1).stderr


def test_an_exported_header_states_the_scaling() -> None:
    configure({"image_mean": [0.2, 0.4, 0.6], "image_std": 0.5})
    invoke("export echo.onnx -o out")
    defines = dict(re.findall(r"#define ECHO_INPUT_0_PIXEL_(\w+) (.+)", Path("out/echo.h").read_text()))
    numbers = {key: [float(x.rstrip("f")) for x in text.strip("{}").split(",")] for key, text in defines.items()}
    assert numbers == {"MEAN": [51, 102, 153], "STD": [127.5] * 3, "BGR": [0]}


@pytest.mark.skipif(not STORED_MODELS.is_dir(), reason="the published models are absent")
def test_published_metadata_is_read() -> None:
    path = STORED_MODELS / "deeplabv3_float.tflite"
    metadata = module_of(dunnock.load(path)).metadata
    assert (metadata["name"], metadata["author"], metadata["version"]) == ("DeepLabV3", "TensorFlow", "v1")
    (scaling,) = json.loads(metadata["dunnock.input_scaling"]).values()
    assert (scaling["mean"], scaling["std"]) == ([127.5], [127.5])
    report = report_of(f"run {STORED_MODELS / 'mlperf_ic_int8.tflite'} {RECORDINGS / 'chelsea.png'}")
    assert report["classes"][0]["index"] == 3  # CIFAR-10's cat.
