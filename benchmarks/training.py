"""Fine-tunes ResNet-18 and MiniLM beside PyTorch: losses, speed and memory."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile

import torch

import dunnock
from benchmarks.models import REPOSITORY, model_path
from benchmarks.options import positive
from benchmarks.report import print_header, print_row, print_setting
from benchmarks.torch_minilm import minilm_stepper
from benchmarks.torch_resnet import resnet18_stepper
from benchmarks.training_jobs import BATCH, MINILM_RATE, RESNET_RATE, minilm_job, resnet_batch
from benchmarks.turns import median_seconds
from dunnock import train

JOBS = {"PyTorch": ("pytorch", ""), "Dunnock": ("dunnock", ""), "Dunnock, 200MB": ("dunnock", "200MB")}


def _listed(losses: list[float]) -> str:
    return ", ".join(f"{loss:.5f}" for loss in losses)


def _probe(runtime: str, budget: str, threads: int) -> dict:
    command = [sys.executable, "-m", "benchmarks.probes.training", runtime, budget, str(threads)]
    with tempfile.TemporaryDirectory() as cache:
        return json.loads(
            subprocess.check_output(command, cwd=REPOSITORY, env=os.environ | {"DUNNOCK_CACHE_DIR": cache})
        )


def resnet18(threads: int, seconds: float) -> None:
    model, (images, labels) = dunnock.load(model_path("resnet18")), resnet_batch()
    probed = {title: _probe(*job, threads) for title, job in JOBS.items()}
    theirs = resnet18_stepper(model.weights, RESNET_RATE)
    steppers = {"PyTorch": lambda _: theirs(images, labels)}
    for title, (_, budget) in list(JOBS.items())[1:]:
        optimizer = train.SGD(learning_rate=RESNET_RATE)
        ours = train.Trainer(
            model, optimizer=optimizer, batch_size=BATCH, threads=threads, memory_budget=budget or None
        )
        steppers[title] = lambda inputs, ours=ours: ours.step(inputs, labels)
    times = median_seconds(steppers, {"image": images}, seconds)
    print_header("ResNet-18", "Losses", "Seconds a step", "Ratio", "Peak MB", "`memory.total` MB", "Rise MB")
    for title, found in probed.items():
        sizes = (f"{found[key] / 1e6:.0f}" if key in found else "-" for key in ("peak", "planned", "rise"))
        print_row(
            title, _listed(found["losses"]), f"{times[title]:.2f}", f"{times['PyTorch'] / times[title]:.2f}x", *sizes
        )


def minilm(threads: int, seconds: float) -> None:
    model, batches, optimizer = minilm_job()
    ours = train.Trainer(model, optimizer=optimizer, batch_size=4, threads=threads)
    steppers = {"PyTorch": minilm_stepper(model.weights, MINILM_RATE), "Dunnock": ours.step}
    losses = {title: [step(*batch) for batch in batches] for title, step in steppers.items()}
    times = median_seconds({t: lambda _, step=step: step(*batches[0]) for t, step in steppers.items()}, {}, seconds)
    print_header("MiniLM", "Losses", "Seconds a step", "Ratio")
    for title, time in times.items():
        print_row(title, _listed(losses[title]), f"{time:.2f}", f"{times['PyTorch'] / time:.2f}x")


def main() -> None:
    jobs = {"resnet18": resnet18, "minilm": minilm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=list(jobs))
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--seconds", type=float, default=20)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print_setting(f"Threads {options.threads}, SGD on every weight. A ratio is PyTorch's time over the row's.", "torch")
    for name in [options.job] if options.job else jobs:
        jobs[name](options.threads, options.seconds)
        print()


if __name__ == "__main__":
    main()
