"""The real models that benchmarks and tests run, and inputs for each."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from benchmarks.inputs import (
    IMAGENET_DEVIATION,
    IMAGENET_MEAN,
    MINILM_REPOSITORY,
    imagenet_images,
    pictures,
    tokenized_passages,
)
from benchmarks.mobilenet import build_mobilenet_v2
from benchmarks.recordings import keyword_features, machine_features, photo
from benchmarks.resnet import build_resnet
from benchmarks.runtimes import litert_interpreter

REPOSITORY = Path(__file__).resolve().parents[1]
BUILT_MODELS = REPOSITORY / ".cache" / "models"
STORED_MODELS = REPOSITORY.parent / "shared" / "data" / "models"

_BUILDERS: dict[str, Callable[[], onnx.ModelProto]] = {
    "resnet18": lambda: build_resnet("resnet18"),
    "resnet50": lambda: build_resnet("resnet50"),
    "mobilenetv2": build_mobilenet_v2,
}
_MINILM_FILES = {"minilm": "onnx/model.onnx", "minilm_int8": "onnx/model_quantized.onnx"}
_STORED_FLOAT_FILES = {
    "ultraface": "ultraface_rfb_320.onnx",
    "mnist": "mnist_cntk.onnx",
    "deeplabv3": "deeplabv3_float.tflite",
}
_STORED_QUANTIZED_FILES = {
    "mobilenetv2_int8": "mobilenet_v2_224_int8.tflite",
    "mobilenetv2_uint8": "mobilenet_v2_224_uint8.tflite",
    "vww_int8": "mlperf_vww_int8.tflite",
    "kws_int8": "mlperf_kws_int8.tflite",
    "ic_int8": "mlperf_ic_int8.tflite",
    "ad_int8": "mlperf_ad_int8.tflite",
    "shufflenet_int8": "shufflenet_v2_qlinear.onnx",
}
_STORED_FILES = _STORED_FLOAT_FILES | _STORED_QUANTIZED_FILES

DYNAMIC_BATCH = (*_BUILDERS, *_MINILM_FILES)
FLOAT_NAMES = (*_BUILDERS, "minilm", *_STORED_FLOAT_FILES)
QUANTIZED_NAMES = (*_STORED_QUANTIZED_FILES, "minilm_int8")
NAMES = (*FLOAT_NAMES, *QUANTIZED_NAMES)


def why_unavailable(name: str, batch: int = 1) -> str | None:
    if name in _STORED_FILES and not model_path(name).is_file():
        return f"{os.path.relpath(model_path(name), REPOSITORY)} is absent"
    if batch != 1 and name not in DYNAMIC_BATCH:
        return "its batch is fixed at 1"
    return None


def model_path(name: str) -> Path:
    """The model's file, which is downloaded or built on first use."""
    if name in _STORED_FILES:
        return STORED_MODELS / _STORED_FILES[name]
    if name in _MINILM_FILES:
        return Path(hf_hub_download(MINILM_REPOSITORY, _MINILM_FILES[name]))
    path = BUILT_MODELS / f"{name}.onnx"
    if not path.is_file():
        contents = _BUILDERS[name]().SerializeToString()
        BUILT_MODELS.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that neither an interrupted build nor a second process sees half a file.
        partial = path.with_suffix(f".{os.getpid()}.partial")
        partial.write_bytes(contents)
        partial.replace(path)
    return path


def sample_inputs(name: str, batch: int = 1, seed: int = 0) -> dict[str, np.ndarray]:
    if name in _BUILDERS:
        return {"image": imagenet_images(batch, seed)}
    if name in _MINILM_FILES:
        return tokenized_passages(batch, seed)
    match name:
        case "ultraface":
            return {"input": (pictures(batch, seed, 3, 240, 320) * 255 - 127) / 128}
        case "mnist":
            return {"Input3": pictures(batch, seed, 1, 28, 28)}
        case "deeplabv3":
            return {"sub_7": photo(seed, 257).astype(np.float32) / 127.5 - 1}
        case "shufflenet_int8":
            return {"input": imagenet_photo(seed)}
        case "mobilenetv2_int8" | "mobilenetv2_uint8":
            return {"input": photo(seed, 224)}
        case "vww_int8":
            return _quantized_input(name, photo(seed, 96) / 255)
        case "ic_int8":
            return _quantized_input(name, photo(seed, 32))
        case "kws_int8":
            return _quantized_input(name, keyword_features(seed))
        case "ad_int8":
            return _quantized_input(name, machine_features(seed))
    raise KeyError(name)


def imagenet_photo(seed: int) -> np.ndarray:
    pixels = photo(seed, 224).transpose(0, 3, 1, 2).astype(np.float32, order="C") / 255
    return (pixels - IMAGENET_MEAN) / IMAGENET_DEVIATION


def _quantized_input(name: str, real: np.ndarray) -> dict[str, np.ndarray]:
    (details,) = litert_interpreter(model_path(name), threads=1).get_input_details()
    scale, zero_point = details["quantization"]
    return {details["name"]: (np.rint(real / scale) + zero_point).clip(-128, 127).astype(np.int8)}
