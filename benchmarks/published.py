"""Every published model, by its file's name, with realistic inputs."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import dunnock
from benchmarks import changing, models
from benchmarks.digits import read_digits
from benchmarks.recordings import keyword_features, machine_features, photo
from benchmarks.runtimes import Arrays

DETECTOR = "ssd_mobilenet_v1_uint8"
FOUR_BIT_ROWS = {"int4_1_row": 1, "int4_64_rows": 64}
LINES = ["A small brown bird", "feeds under hedges", "Platform 42, at 18:05"]


def noisy_frame(seed: int) -> list[np.ndarray]:
    """A spectrum's magnitudes, and the state that earlier frames might have left."""
    random = np.random.default_rng(seed)
    sound = np.convolve(random.normal(0, 0.02, 512), np.ones(6), "same")
    return [np.abs(np.fft.rfft(sound)).reshape(1, 1, -1), random.uniform(-0.3, 0.3, (1, 2, 128, 2))]


def digit(seed: int) -> np.ndarray:
    return read_digits()[0][seed]["Input3"][0]


REAL_INPUTS = {
    "blazeface_short_fp16": lambda seed: [photo(seed, 128) / 127.5 - 1],
    "deeplabv3_float": lambda seed: [photo(seed, 257) / 127.5 - 1],
    "dtln_1_hybrid": noisy_frame,
    **{f"mlperf_ad_{form}": lambda seed: [machine_features(seed)] for form in ("float", "int8")},
    **{f"mlperf_ic_{form}": lambda seed: [photo(seed, 32) / 1] for form in ("float", "int8")},
    **{f"mlperf_kws_{form}": lambda seed: [keyword_features(seed)] for form in ("float", "int8")},
    **{f"mlperf_vww_{form}": lambda seed: [photo(seed, 96) / 255] for form in ("float", "int8")},
    **{f"mnist_lstm_{form}": lambda seed: [digit(seed)] for form in ("float", "int8")},
    **{f"mobilenet_v2_224_{form}": lambda seed: [photo(seed, 224)] for form in ("int8", "uint8")},
    DETECTOR: lambda seed: [photo(seed, 300)],
}


def stored(info: dunnock.TensorInfo, x: np.ndarray) -> np.ndarray:
    if info.quantization is not None and x.dtype != info.dtype:
        limits = np.iinfo(info.dtype)
        x = (np.rint(x / info.quantization.scale) + info.quantization.zero_point).clip(limits.min, limits.max)
    return x.astype(info.dtype)


def page() -> Image.Image:
    picture = Image.new("RGB", (480, 200), "white")
    ImageDraw.Draw(picture).multiline_text((20, 20), "\n".join(LINES), "black", ImageFont.load_default(36), spacing=22)
    return picture


def ocr_inputs(height: int, width: int, box: tuple[int, int, int, int] | None = None) -> Arrays:
    return {"x": np.float32(page().crop(box).resize((width, height))).transpose(2, 0, 1)[None].copy() / 127.5 - 1}


_LISTED = {models.model_path(name).stem for name in models.NAMES if name not in models.DYNAMIC_BATCH}
OTHER_NAMES = (*(name for name in REAL_INPUTS if name not in _LISTED), "silero_vad", "ppocr_v4_det", "ppocr_v4_rec")
"""Those that `models.NAMES` lacks."""


def path_of(name: str) -> Path | None:
    """None where the file is absent."""
    if name in models.NAMES:
        path: Path | None = models.model_path(name)
    elif name in FOUR_BIT_ROWS:
        path = changing.four_bit_product_path(FOUR_BIT_ROWS[name])
    elif name.startswith("ppocr"):
        path = changing.ocr_path(name[-3:])
    else:
        path = models.STORED_MODELS / f"{name}.{'tflite' if name in REAL_INPUTS else 'onnx'}"
    return path if path is not None and path.is_file() else None


def inputs_of(name: str, batch: int = 1) -> Arrays:
    if name in models.NAMES:
        return models.sample_inputs(name, batch)
    if name in REAL_INPUTS:
        infos = dunnock.load(path_of(name)).inputs
        return {info.name: np.ascontiguousarray(stored(info, x)) for info, x in zip(infos, REAL_INPUTS[name](0))}
    if name in FOUR_BIT_ROWS:
        return {"x": np.random.default_rng(0).standard_normal((FOUR_BIT_ROWS[name], 576), np.float32)}
    if name == "silero_vad":
        sound = np.random.default_rng(0).normal(0, 0.1, (1, 576)).astype(np.float32)
        return {"input": sound, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    return ocr_inputs(320, 320) if name == "ppocr_v4_det" else ocr_inputs(48, 320, (0, 15, 400, 70))
