"""One fine-tuning job in a process of its own: its first losses and its resident memory."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable

import numpy as np

import dunnock
from benchmarks.inputs import imagenet_images
from benchmarks.language_models import folder_of
from benchmarks.models import model_path
from benchmarks.probes.memory import resident_bytes
from benchmarks.probes.training import peak_bytes
from dunnock import generate, train

STEPS, RANK, RATE, TOKENS = 4, 8, 1e-3, 256


def token_batch() -> tuple[np.ndarray, np.ndarray]:
    tokens = np.random.default_rng(0).integers(0, 49152, (1, TOKENS + 1))
    return tokens[:, :-1].copy(), tokens[:, 1:].copy()


def adapter_stepper(runtime: str, threads: int) -> Callable[[np.ndarray, np.ndarray], float]:
    if runtime == "pytorch":
        import torch

        from benchmarks import torch_adapters

        torch.set_num_threads(threads)
        return torch_adapters.adapter_stepper(folder_of("135M"), RANK, RATE)
    trainer = train.Trainer(
        generate.load_trainable(folder_of("135M"), weights="int4"),
        adapters=train.LowRank(rank=RANK, weights=["blk.*"]),
        optimizer=train.Adam(learning_rate=RATE),
        batch_size=1,
        shapes={"tokens": (1, TOKENS)},
        threads=threads,
    )
    return lambda tokens, labels: trainer.step({"tokens": tokens}, labels)


def adapters(runtime: str, threads: int) -> dict:
    step = adapter_stepper(runtime, threads)
    return {"losses": [step(*token_batch()) for _ in range(STEPS)], "peak": peak_bytes()}


def swapping_trainer(folder: str, threads: int) -> train.Trainer:
    model = dunnock.load(model_path("resnet50"))
    return train.Trainer(model, optimizer=train.Adam(), batch_size=2, swap=folder or None, threads=threads)


def swap(folder: str, threads: int) -> dict:
    """The rise is from before the model is opened to the peak, so it counts the compiler too."""
    images, labels = imagenet_images(2, 0), np.array([3, 500])
    before = resident_bytes()
    trainer = swapping_trainer(folder, threads)
    losses = [trainer.step({"image": images}, labels) for _ in range(STEPS)]
    return {"losses": losses, "rise": peak_bytes() - before, "planned": trainer.memory.total}


if __name__ == "__main__":
    job, argument, threads = sys.argv[1:]
    print(json.dumps({"adapters": adapters, "swap": swap}[job](argument, int(threads))))
