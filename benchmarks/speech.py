"""Races Whisper tiny against ONNX Runtime on 20 s of synthesised speech, as a first call with a warm cache."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
import wave
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.changing import PIPER_VOICE, piper_path
from benchmarks.models import BUILT_MODELS
from benchmarks.options import positive
from benchmarks.report import print_header, print_row, print_setting
from benchmarks.runtimes import open_dunnock, open_onnxruntime
from examples import transcribe

RUNTIMES = {"Dunnock": partial(open_dunnock, backend="cpu,reference"), "ONNX Runtime": open_onnxruntime}
# Harvard sentences, in the phonemes of eSpeak's American English.
SENTENCES = """\
ðə bˈɜːtʃ kənˈuː slˈɪd ɔnðə smˈuːð plˈæŋks.
ɡlˈuː ðə ʃˈiːt tə ðə dˈɑːɹk blˈuː bˈækɡɹaʊnd.
ɪts ˈiːzi tə tˈɛl ðə dˈɛpθ əvə wˈɛl.
ðiːz dˈeɪz ɐ tʃˈɪkɪn lˈɛɡ ɪz ɐ ɹˈɛɹ dˈɪʃ.
ɹˈaɪs ɪz ˈɔfən sˈɜːvd ɪn ɹˈaʊnd bˈoʊlz.
ðə dʒˈuːs ʌv lˈɛmənz mˌeɪks fˈaɪn pˈʌntʃ.
ðə bˈɑːks wʌz θɹˈoʊn bᵻsˌaɪd ðə pˈɑːɹkt tɹˈʌk.
fˈoːɹ ˈaʊɚz ʌv stˈɛdi wˈɜːk fˈeɪsd ˌʌs."""  # noqa: RUF001


def speech_path() -> Path:
    if not (path := BUILT_MODELS / "speech.wav").exists():
        about = json.loads(Path(hf_hub_download(PIPER_VOICE[0], f"{PIPER_VOICE[1]}.json")).read_text())
        run, parts = open_onnxruntime(piper_path(), 2), []
        for line in SENTENCES.splitlines():
            ids = [1, 0, *(number for mark in line for number in (*about["phoneme_id_map"][mark], 0)), 2]
            inputs = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}
            parts.append(run(inputs)["output"].ravel())
        BUILT_MODELS.mkdir(parents=True, exist_ok=True)
        with wave.open(str(path), "w") as file:
            file.setparams((1, 2, about["audio"]["sample_rate"], 0, "NONE", ""))
            file.writeframes((np.concatenate(parts).clip(-1, 1) * 32767).astype("<i2").tobytes())
    return path


def first_call(runtime: str, threads: int) -> tuple[list[int], float, float]:
    """Its tokens, the seconds of opening the models, and those of the call."""
    features, settings = transcribe.log_mel(transcribe.read_sound(str(speech_path()))), transcribe.read_settings()
    paths = [hf_hub_download(transcribe.REPOSITORY, name) for name in transcribe.FILES]
    start = time.perf_counter()
    encode, decode = (RUNTIMES[runtime](path, threads) for path in paths)
    opened = time.perf_counter()
    return (
        transcribe.greedy_tokens(encode, decode, features, settings, "en"),
        opened - start,
        time.perf_counter() - opened,
    )


def _process(runtime: str, threads: int) -> list:
    code = f"import json, benchmarks.speech as s; print(json.dumps(s.first_call({runtime!r}, {threads})))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=positive, nargs="+", default=[1, 2])
    parser.add_argument("--turns", type=positive, default=5)
    options = parser.parse_args()
    seconds = len(transcribe.read_sound(str(speech_path()))) / transcribe.RATE
    print_setting(f"Seconds for {seconds:.0f} s of speech, the median of {options.turns} turns.", "onnxruntime")
    print_header("Threads", "Work", *RUNTIMES, "Ratio")
    for threads in options.threads:
        _process("Dunnock", threads)  # Fills the cache.
        turns = [[_process(runtime, threads) for runtime in RUNTIMES] for _ in range(options.turns)]
        if any(ours[0] != theirs[0] for ours, theirs in turns):
            raise SystemExit("The transcripts differ.")
        times = np.median([[each[1:] for each in turn] for turn in turns], 0)
        for work, (ours, theirs) in (("first call", times[:, 1]), ("with opening", times.sum(1))):
            print_row(threads, work, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
