"""The fine-tuning jobs that Dunnock and PyTorch both do."""

from __future__ import annotations

import numpy as np

import dunnock
from benchmarks.inputs import imagenet_images, tokenized_passages
from benchmarks.models import model_path
from dunnock import train

BATCH, RESNET_RATE, MINILM_RATE = 16, 0.01, 0.02
PYTORCH_LOSSES = [0.69923, 0.66548, 0.68853, 0.59950, 0.66656]
"""Of `minilm_job`, from PyTorch 2.13. `python -m benchmarks.training minilm` prints them."""


def resnet_batch() -> tuple[np.ndarray, np.ndarray]:
    return imagenet_images(BATCH, 0), np.random.default_rng(0).integers(0, 1000, BATCH)


def minilm_job() -> tuple[dunnock.Model, list[tuple[dict[str, np.ndarray], np.ndarray]], train.SGD]:
    model = train.with_head(dunnock.load(model_path("minilm")), classes=2, replace=False, mask="attention_mask")
    batches = [(tokenized_passages(4, step % 2), np.array([0, 1, 1, step % 2])) for step in range(5)]
    return model, batches, train.SGD(learning_rate=MINILM_RATE)
