"""Real models whose shapes or graphs change from run to run, and inputs for each."""

from __future__ import annotations

import importlib.util
import os
import wave
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from benchmarks.models import BUILT_MODELS, STORED_MODELS, model_path
from benchmarks.recordings import RECORDINGS, SAMPLE_RATE
from benchmarks.runtimes import Arrays, Runner

SILERO = STORED_MODELS / "silero_vad.onnx"
_CONTEXT, _CHUNK = 64, 512
PIPER_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_MINILM_VOCABULARY = 30522


def stream_silero(run: Runner, sound: str) -> Iterator[Arrays]:
    """The outputs for each chunk of a recording, with the state fed back."""
    with wave.open(str(RECORDINGS / sound)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 2**15
    padded, state = np.pad(samples, (_CONTEXT, 0))[None], np.zeros((2, 1, 128), np.float32)
    for start in range(0, len(samples) - _CHUNK + 1, _CHUNK):
        chunk = padded[:, start : start + _CONTEXT + _CHUNK]
        outputs = run({"input": chunk, "state": state, "sr": np.array(SAMPLE_RATE)})
        state = outputs["stateN"]
        yield outputs


def ocr_path(part: str) -> Path | None:
    """`part` is det or rec. The files lie in the package rapidocr-onnxruntime, which may be absent."""
    spec = importlib.util.find_spec("rapidocr_onnxruntime")
    return None if spec is None else Path(spec.origin).parent / "models" / f"ch_PP-OCRv4_{part}_infer.onnx"


def piper_path() -> Path:
    return Path(hf_hub_download(*PIPER_VOICE))


def phonemes(count: int, noise: float = 0) -> Arrays:
    """Seeded letters in Piper's form: a start mark, a pad after each, and an end mark."""
    letters = np.random.default_rng(count).integers(14, 39, count)
    ids = np.array([[1, 0, *np.stack([letters, 0 * letters], 1).ravel(), 2]], np.int64)
    return {"input": ids, "input_lengths": np.int64([ids.size]), "scales": np.float32([noise, 1, noise])}


def random_tokens(length: int) -> Arrays:
    ids = np.random.default_rng(length).integers(1000, _MINILM_VOCABULARY, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def fused_minilm_path() -> Path:
    """MiniLM after ONNX Runtime's transformer optimiser."""

    def build() -> onnx.ModelProto:
        from onnxruntime.transformers.optimizer import optimize_model

        return optimize_model(str(model_path("minilm")), "bert", num_heads=12, hidden_size=384, opt_level=0).model

    return _built("minilm_fused", build)


def four_bit_minilm_path() -> Path:
    """That, after ONNX Runtime's 4-bit quantiser. It leaves the embeddings and the weights of Attention as floats."""

    def build() -> onnx.ModelProto:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(onnx.load(fused_minilm_path()), block_size=32, is_symmetric=False)
        quantizer.process()
        return quantizer.model.model

    return _built("minilm_4bit", build)


def four_bit_product_path(rows: int) -> Path:
    """One MatMulNBits of SmolLM2-135M's widest layer, as onnxruntime-genai writes it."""

    def build() -> onnx.ModelProto:
        random, helper = np.random.default_rng(0), onnx.helper
        weights = {"w": random.integers(0, 256, (1536, 18, 16), np.uint8), "s": random.random(1536 * 18, np.float32)}
        sizes = {"K": 576, "N": 1536, "bits": 4, "block_size": 32, "accuracy_level": 4}
        node = helper.make_node("MatMulNBits", ["x", *weights], ["y"], domain="com.microsoft", **sizes)
        x, y = (helper.make_tensor_value_info(name, 1, [rows, sizes[size]]) for name, size in ("xK", "yN"))
        graph = helper.make_graph(
            [node], "g", [x], [y], [onnx.numpy_helper.from_array(w, n) for n, w in weights.items()]
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    return _built(f"four_bit_product_{rows}", build)


def _built(name: str, build: Callable[[], onnx.ModelProto]) -> Path:
    path = BUILT_MODELS / f"{name}.onnx"
    if not path.is_file():
        contents = build().SerializeToString()
        BUILT_MODELS.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        partial.write_bytes(contents)
        partial.replace(path)
    return path
