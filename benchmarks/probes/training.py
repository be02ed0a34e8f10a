"""The first losses of fine-tuning ResNet-18, and the resident memory that it takes."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path

import dunnock
from benchmarks.models import model_path
from benchmarks.probes.memory import load_libraries, resident_bytes
from benchmarks.training_jobs import BATCH, RESNET_RATE, resnet_batch
from dunnock import train
from dunnock.backends import pages

STEPS = 4


def peak_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main(runtime: str, budget: str, threads: str) -> None:
    images, labels = resnet_batch()
    if runtime == "pytorch":
        import torch

        from benchmarks.torch_resnet import resnet18_stepper

        torch.set_num_threads(int(threads))
        step = resnet18_stepper(dunnock.load(model_path("resnet18")).weights, RESNET_RATE)
        print(json.dumps({"losses": [step(images, labels) for _ in range(STEPS)], "peak": peak_bytes()}))
        return
    load_libraries("cpu", int(threads))
    pages.drop_library("libllvmlite")  # As a trainer does.
    before = resident_bytes()
    trainer = train.Trainer(
        dunnock.load(model_path("resnet18")),
        optimizer=train.SGD(learning_rate=RESNET_RATE),
        batch_size=BATCH,
        threads=int(threads),
        memory_budget=budget or None,
    )
    losses = [trainer.step({"image": images}, labels) for _ in range(STEPS)]
    figures = {"planned": trainer.memory.total, "rise": resident_bytes() - before, "peak": peak_bytes()}
    print(json.dumps({"losses": losses, **figures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
