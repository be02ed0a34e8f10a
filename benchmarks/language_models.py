"""SmolLM2 in each peer's own format, made on first use."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.gguf_writing import write_gguf
from benchmarks.models import BUILT_MODELS

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
SIZES = ("135M", "360M")


def folder_of(size: str) -> Path:
    return Path(snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=["*.json", "*.safetensors"]))


def gguf_of(size: str, kind: str) -> Path:
    """By llama.cpp's quantiser, with every matrix of the one type where its width allows.

    The kind "usual Q4_0" is its default mix, in which the embedding has 8 bits.
    """
    import llama_cpp

    if not (path := BUILT_MODELS / f"smollm2-{size}-{kind.replace(' ', '-')}.gguf").exists():
        BUILT_MODELS.mkdir(parents=True, exist_ok=True)
        if kind == "F16":
            return write_gguf(folder_of(size), path, kind)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.split()[-1]}{'_S' * (kind in ('Q4_K', 'Q5_K'))}")
        options.pure = " " not in kind
        if llama_cpp.llama_model_quantize(bytes(gguf_of(size, "F16")), bytes(path), ctypes.byref(options)):
            raise SystemExit(f"llama.cpp could not write {path}")
    return path


def genai_of(size: str) -> Path:
    if not ((path := BUILT_MODELS / f"smollm2-{size}-genai") / "genai_config.json").exists():
        options = ["-i", folder_of(size), "-o", path, "-p", "int4", "-e", "cpu", "-c", BUILT_MODELS / "genai-work"]
        subprocess.run(
            [sys.executable, "-m", "onnxruntime_genai.models.builder", *options], check=True, capture_output=True
        )
    return path
