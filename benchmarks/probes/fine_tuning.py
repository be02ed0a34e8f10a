"""One fine-tuning job in a process of its own: its first losses and its resident memory."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import dunnock
from dunnock import generate, train

STEPS, RANK, RATE, TOKENS = 4, 8, 1e-3, 256


def status_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def token_batch() -> tuple[np.ndarray, np.ndarray]:
    tokens = np.random.default_rng(0).integers(0, 49152, (1, TOKENS + 1))
    return tokens[:, :-1].copy(), tokens[:, 1:].copy()


def adapter_stepper(runtime: str, folder: str, threads: int) -> Callable[[np.ndarray, np.ndarray], float]:
    if runtime == "pytorch":
        import torch

        from benchmarks import torch_adapters

        torch.set_num_threads(threads)
        return torch_adapters.adapter_stepper(folder, RANK, RATE)
    trainer = train.Trainer(
        generate.load_trainable(folder, weights="int4"),
        adapters=train.LowRank(rank=RANK, weights=["blk.*"]),
        optimizer=train.Adam(learning_rate=RATE),
        batch_size=1,
        shapes={"tokens": (1, TOKENS)},
        threads=threads,
    )
    return lambda tokens, labels: trainer.step({"tokens": tokens}, labels)


def adapters(runtime: str, folder: str, threads: int) -> dict:
    step = adapter_stepper(runtime, folder, threads)
    return {"losses": [step(*token_batch()) for _ in range(STEPS)], "peak": status_bytes("VmHWM")}


def picture_batch(count: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    rng = np.random.default_rng(0)
    return {"image": rng.standard_normal((count, 3, 224, 224), np.float32)}, rng.integers(0, 1000, count)


def swapping_trainer(folder: str, model: str, threads: int) -> train.Trainer:
    optimizer = train.Adam(learning_rate=RATE)
    return train.Trainer(dunnock.load(model), optimizer=optimizer, batch_size=2, swap=folder or None, threads=threads)


def swap(folder: str, model: str, threads: int) -> dict:
    """The rise is from before the model is opened to the peak, so it counts the parser and the compiler too."""
    batch = picture_batch(2)
    before = status_bytes("VmRSS")
    trainer = swapping_trainer(folder, model, threads)
    losses = [trainer.step(*batch) for _ in range(STEPS)]
    return {"losses": losses, "rise": status_bytes("VmHWM") - before, "planned": trainer.memory.total}


if __name__ == "__main__":
    job, setting, source, threads = sys.argv[1:]
    print(json.dumps({"adapters": adapters, "swap": swap}[job](setting, source, int(threads))))
