"""Uses one public package as its own documentation does, and knows nothing of Dunnock: `programs.py NAME RESULT`."""

import json
import resource
import statistics
import sys
import tempfile
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Job = Callable[[], Any]
MINILM = "Xenova/all-MiniLM-L6-v2"
TEXTS = ["The dunnock is a small brown bird that creeps under hedges.", "Flash the image to the board, and boot it."]
SECONDS, LEAST_RUNS = 1.5, 3


def chirps(rate: int, seconds: int) -> np.ndarray:
    moments = np.arange(rate * seconds) / rate
    tone = np.sin(2 * np.pi * (3000 * moments + 60 * np.sin(40 * moments))) * np.sin(9 * moments) ** 2
    return (9000 * tone + np.random.default_rng(0).normal(0, 300, moments.size)).astype(np.int16)


def magika() -> Job:
    from magika import Magika

    finder, contents = Magika(), [Path(json.__file__).read_bytes(), json.dumps(TEXTS * 9).encode()]
    return lambda: [(str(each.output.label), each.score) for each in map(finder.identify_bytes, contents)]


def fastembed() -> Job:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), 384)
    model = TextEmbedding(MINILM)
    return lambda: list(model.embed(TEXTS))


def optimum() -> Job:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    model = ORTModelForFeatureExtraction.from_pretrained(MINILM, subfolder="onnx", file_name="model.onnx")
    tokens = AutoTokenizer.from_pretrained(MINILM)(TEXTS, padding=True, return_tensors="pt")
    return lambda: model(**tokens).last_hidden_state.numpy()


def piper() -> Job:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))
    steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: [chunk.audio_float_array for chunk in voice.synthesize(TEXTS[0], steady)]


def rapidocr() -> Job:
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    engine, page = RapidOCR(params={"Global.log_level": "error"}), Image.new("RGB", (900, 200), "white")
    ImageDraw.Draw(page).text((20, 40), "\n\n".join(TEXTS), "black", font_size=28)
    return lambda: [(read := engine(np.array(page))).txts, read.scores, read.boxes]


def openwakeword() -> Job:
    from openwakeword.model import Model

    np.random.seed(0)  # It starts its buffers with noise.
    model, sound = Model(inference_framework="onnx"), chirps(16000, 2)
    return lambda: [list(scores.values()) for scores in model.predict_clip(sound)]


def birdnetlib() -> Job:
    if "tflite_runtime" not in sys.modules:
        try:
            import tflite_runtime  # noqa: F401
        except ImportError:  # That package is no longer built for NumPy 2. LiteRT is its successor.
            import ai_edge_litert.interpreter

            sys.modules["tflite_runtime"] = ai_edge_litert
            sys.modules["tflite_runtime.interpreter"] = ai_edge_litert.interpreter
    from birdnetlib import Recording
    from birdnetlib.analyzer import Analyzer

    analyzer, file = Analyzer(), tempfile.NamedTemporaryFile(suffix=".wav")  # noqa: SIM115
    with wave.open(file.name, "wb") as sound:
        sound.setparams((1, 2, 48000, 0, "NONE", ""))
        sound.writeframes(chirps(48000, 6).tobytes())

    def listen() -> Any:
        (recording := Recording(analyzer, file.name, min_conf=0.01)).analyze()
        return [(each["common_name"], each["confidence"]) for each in recording.detections]

    return listen


PROGRAMS = {each.__name__: each for each in (magika, fastembed, optimum, piper, rapidocr, openwakeword, birdnetlib)}


def main() -> None:
    job, times = PROGRAMS[sys.argv[1]](), list[float]()
    result, answered = job(), time.time()
    while len(times) < LEAST_RUNS or sum(times) < SECONDS:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    report = {"result": result, "answered": answered, "seconds": statistics.median(times), "peak": peak}
    report["is_ours"] = "dunnock.runtime.session" in sys.modules
    Path(sys.argv[2]).write_text(json.dumps(report, default=lambda array: array.tolist()))


if __name__ == "__main__":
    main()
