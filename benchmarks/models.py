"""The real models that benchmarks and tests run, and inputs for each."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from benchmarks.inputs import MINILM_REPOSITORY, imagenet_images, pictures, tokenized_passages
from benchmarks.mobilenet import build_mobilenet_v2
from benchmarks.resnet import build_resnet

REPOSITORY = Path(__file__).resolve().parents[1]
BUILT_MODELS = REPOSITORY / ".cache" / "models"
STORED_MODELS = REPOSITORY.parent / "shared" / "data" / "models"

_BUILDERS: dict[str, Callable[[], onnx.ModelProto]] = {
    "resnet18": lambda: build_resnet("resnet18"),
    "resnet50": lambda: build_resnet("resnet50"),
    "mobilenetv2": build_mobilenet_v2,
}
_STORED_FILES = {"ultraface": "ultraface_rfb_320.onnx", "mnist": "mnist_cntk.onnx"}

DYNAMIC_BATCH = (*_BUILDERS, "minilm")
NAMES = (*DYNAMIC_BATCH, *_STORED_FILES)


def why_unavailable(name: str, batch: int = 1) -> str | None:
    if name in _STORED_FILES and not model_path(name).is_file():
        return f"{os.path.relpath(model_path(name), REPOSITORY)} is absent"
    if batch != 1 and name not in DYNAMIC_BATCH:
        return "its batch is fixed at 1"
    return None


def model_path(name: str) -> Path:
    """The model's ONNX file, which is downloaded or built on first use."""
    if name in _STORED_FILES:
        return STORED_MODELS / _STORED_FILES[name]
    if name == "minilm":
        return Path(hf_hub_download(MINILM_REPOSITORY, "onnx/model.onnx"))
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
    if name == "minilm":
        return tokenized_passages(batch, seed)
    if name == "ultraface":
        return {"input": (pictures(batch, seed, 3, 240, 320) * 255 - 127) / 128}
    if name == "mnist":
        return {"Input3": pictures(batch, seed, 1, 28, 28)}
    raise KeyError(name)
