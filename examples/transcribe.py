"""Transcribes a WAV file with Whisper tiny. The first run downloads it (150 MB)."""

import argparse
import json
import wave
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import dunnock

REPOSITORY = "Xenova/whisper-tiny"
FILES = "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"
RATE, WINDOW, HOP, BANDS = 16000, 400, 160, 80
PIECE = 30 * RATE
"""The model hears this much at once. A word that lies across two pieces may be misheard."""
LAYERS, HEADS, HEAD_SIZE = 4, 6, 64
Arrays = dict[str, np.ndarray]
Run = Callable[[Arrays], Arrays]


def read_sound(path: str) -> np.ndarray:
    """One channel at 16 kHz, from -1 to 1."""
    try:
        with wave.open(path) as file:
            if file.getsampwidth() != 2:
                raise wave.Error(f"its samples have {8 * file.getsampwidth()} bits")
            frames = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
            count = len(frames) * RATE // file.getframerate()
    except (OSError, EOFError, ValueError, wave.Error) as failure:
        raise SystemExit(f"{path} cannot be read ({failure}). Give a WAV file of 16-bit PCM.") from None
    if not count:
        raise SystemExit(f"{path} holds no sound.")
    return np.fft.irfft(np.fft.rfft(frames.mean(axis=1) / 32768), count) * count / len(frames)


def mel_filters() -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = (edges[band : band + 3] for band in range(BANDS))
    return np.array([np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners])


def log_mel(sound: np.ndarray) -> np.ndarray:
    padded = np.pad(np.pad(sound, (0, PIECE - len(sound))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(mel_filters() @ power.T, 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4)[None].astype(np.float32)


def read_settings() -> dict:
    return json.loads(Path(hf_hub_download(REPOSITORY, "generation_config.json")).read_text())


def greedy_tokens(encode: Run, decode: Run, features: np.ndarray, settings: dict, language: str) -> list[int]:
    start = [settings["decoder_start_token_id"], settings["lang_to_id"][f"<|{language}|>"]]
    start += [settings["task_to_id"]["transcribe"], settings["no_timestamps_token_id"]]
    parts = [
        f"{layer}.{side}.{part}"
        for layer in range(LAYERS)
        for side in ("decoder", "encoder")
        for part in ("key", "value")
    ]
    inputs = {f"past_key_values.{part}": np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32) for part in parts}
    inputs["encoder_hidden_states"] = encode({"input_features": features})["last_hidden_state"]
    tokens: list[int] = []
    while len(start) + len(tokens) < settings["max_length"]:
        outputs = decode(
            inputs | {"input_ids": np.array([tokens[-1:] or start]), "use_cache_branch": np.array([bool(tokens)])}
        )
        # Only the first step works out the keys and values of the sound.
        inputs |= {f"past_key_values.{x}": outputs[f"present.{x}"] for x in parts if "decoder" in x or not tokens}
        logits = outputs["logits"][0, -1]
        logits[settings["suppress_tokens"] + ([] if tokens else settings["begin_suppress_tokens"])] = -np.inf
        if (token := int(logits.argmax())) == settings["eos_token_id"]:
            break
        tokens.append(token)
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav")
    parser.add_argument("--language", default="en", help="the code of the language spoken, such as de")
    options = parser.parse_args()
    sound, settings = read_sound(options.wav), read_settings()
    if f"<|{options.language}|>" not in settings["lang_to_id"]:
        parser.error(f"Whisper knows no language {options.language!r}. Give a code such as en.")

    encoder, decoder = (dunnock.load(f"hf://{REPOSITORY}/{name}").compile() for name in FILES)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    for start in range(0, len(sound), PIECE):
        features = log_mel(sound[start : start + PIECE])
        print(tokenizer.decode(greedy_tokens(encoder.run, decoder.run, features, settings, options.language)).strip())


if __name__ == "__main__":
    main()
