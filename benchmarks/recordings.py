"""Inputs made from real photographs and sounds. Quantised models saturate on noise, and then agree on nothing."""

from __future__ import annotations

import wave
from pathlib import Path

import numpy as np
from PIL import Image

RECORDINGS = Path(__file__).resolve().parents[2] / "shared" / "data" / "models" / "inputs"
PHOTOS = ("chelsea.png", "astronaut.png")
SOUNDS = ("yes_1000ms.wav", "noise_1000ms.wav")
SAMPLE_RATE = 16_000


def photo(seed: int, size: int) -> np.ndarray:
    """RGB bytes, [1, size, size, 3]. The first seeds give each photo whole, and later ones a random part of it."""
    picture = Image.open(RECORDINGS / PHOTOS[seed % len(PHOTOS)]).convert("RGB")
    if seed >= len(PHOTOS):
        left, top, right, bottom = np.random.default_rng(seed).uniform(0, 0.3, 4) * (picture.size * 2)
        picture = picture.crop((left, top, picture.width - right, picture.height - bottom))
    return np.array(picture.resize((size, size), Image.Resampling.BILINEAR))[None]


def keyword_features(seed: int) -> np.ndarray:
    """Ten cepstral coefficients of 49 frames, as MLPerf Tiny's keyword spotter takes them."""
    sound = _sound(seed)
    bands = np.log(_mel_bands(sound / np.abs(sound).max(), window=480, hop=320, bands=40, top=4000, power=1) + 1e-6)
    cosines = np.cos(np.pi / 40 * np.outer(np.arange(40) + 0.5, np.arange(10))) * (2 / 40) ** 0.5
    return (bands @ cosines).astype(np.float32)[None, :, :, None]


def machine_features(seed: int) -> np.ndarray:
    """Five frames of 128 bands in decibels, as MLPerf Tiny's anomaly detector takes them."""
    bands = _mel_bands(_sound(seed), window=1024, hop=512, bands=128, top=SAMPLE_RATE / 2, power=2)
    return (10 * np.log10(bands[12:17] / 32 + 1e-10)).astype(np.float32).reshape(1, -1)


def _sound(seed: int) -> np.ndarray:
    with wave.open(str(RECORDINGS / SOUNDS[seed % len(SOUNDS)])) as file:
        samples = np.frombuffer(file.readframes(SAMPLE_RATE), "<i2") / 32768
    return np.roll(samples, 700 * (seed // len(SOUNDS)))


def _mel_bands(sound: np.ndarray, *, window: int, hop: int, bands: int, top: float, power: int) -> np.ndarray:
    frames = np.lib.stride_tricks.sliding_window_view(sound, window)[::hop] * np.hanning(window)
    mels = np.log1p(np.fft.rfftfreq(window, 1 / SAMPLE_RATE) / 700)
    edges = np.linspace(np.log1p(20 / 700), np.log1p(top / 700), bands + 2)
    triangles = np.stack([np.interp(mels, edges[band : band + 3], [0, 1, 0]) for band in range(bands)], axis=1)
    return np.abs(np.fft.rfft(frames)) ** power @ triangles
