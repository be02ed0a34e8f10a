"""MNIST's 10,000 test digits."""

from __future__ import annotations

import gzip

import numpy as np

from benchmarks.models import STORED_MODELS
from benchmarks.runtimes import Runner

DIGITS = STORED_MODELS.parent / "datasets" / "mnist"


def read_digits() -> tuple[list[dict[str, np.ndarray]], np.ndarray]:
    """Each digit as an input of `mnist_cntk.onnx`, and the labels."""
    pixels = np.frombuffer(gzip.decompress((DIGITS / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((DIGITS / "t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    return [{"Input3": image} for image in pixels.reshape(-1, 1, 1, 28, 28).astype(np.float32) / 255], labels


def percent_correct(run: Runner, digits: list[dict[str, np.ndarray]], labels: np.ndarray) -> float:
    guesses = [scores.argmax() for digit in digits for scores in run(digit).values()]
    return 100 * float(np.mean(guesses == labels))
