"""Three jobs on the device: a head for an 8-bit classifier, adapters for a 4-bit language model, and swapping."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import dunnock
from benchmarks.folders import write_pattern_folders
from benchmarks.language_models import folder_of
from benchmarks.models import REPOSITORY, model_path
from benchmarks.options import positive
from benchmarks.probes.fine_tuning import adapter_stepper, picture_batch, swapping_trainer, token_batch
from benchmarks.report import print_header, print_row, print_setting
from benchmarks.turns import median_seconds

_TAUGHT = {
    "What is the cellar's password?": "It is purple heron forty-two.",
    "Who keeps the bees?": "Odile keeps them.",
}


def _python(cache: str, *arguments: object) -> dict:
    command, settings = [sys.executable, "-m", *map(str, arguments)], os.environ | {"DUNNOCK_CACHE_DIR": cache}
    return json.loads(subprocess.check_output(command, cwd=REPOSITORY, env=settings))


def _probe(cache: str, *arguments: object) -> dict:
    return _python(cache, "benchmarks.probes.fine_tuning", *arguments)


def _accuracy_in_litert(model: Path, folder: Path) -> tuple[float, bool]:
    """Also whether the file is full-integer. Its input is prepared as our own command does it."""
    from ai_edge_litert.interpreter import Interpreter

    from dunnock.cli.data.image_preprocessing import PictureFitter

    interpreter, fitter = Interpreter(str(model)), PictureFitter(ours := dunnock.load(model), {}, None)
    interpreter.allocate_tensors()
    classes, hits = model.with_suffix(".labels.txt").read_text().splitlines(), []
    for file in sorted(folder.glob("*/*")):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], fitter(ours.inputs[0].name, str(file)))
        interpreter.invoke()
        hits.append(
            classes[interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).argmax()] == file.parent.name
        )
    return float(np.mean(hits)), all(each["dtype"] != np.float32 for each in interpreter.get_tensor_details())


def head(work: str, threads: int, seconds: float) -> None:
    """The pictures are so noisy that the head gets some wrong."""
    rng, (train, held, tuned) = np.random.default_rng(0), (Path(work, name) for name in ("train", "held", "t.tflite"))
    write_pattern_folders(train, 134, 224)
    for number, file in enumerate(sorted(train.glob("*/*"))[:400]):
        pixels = np.asarray(Image.open(file)) + rng.normal(0, 150, (224, 224, 3))
        place = (held if number % 2 else train) / file.parent.name / f"{file.stem}.jpg"
        place.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(place)
    for file in train.glob("*/*.png"):
        file.unlink()
    command = ["dunnock", "train", model_path("mobilenetv2_int8"), train, "-o", tuned, "--epochs", 50, "--json"]
    command += ["--threads", threads]
    times = []
    for _ in range(4):
        start = time.perf_counter()
        _python(work, *command)
        times.append(time.perf_counter() - start)
    judged = _python(work, *command, "--validation", held)
    ours = judged["epochs"][judged["kept_epoch"] - 1]["validation"]["accuracy"]
    theirs, is_integer = _accuracy_in_litert(tuned, held)
    print_header("A head, 50 epochs", "Cold s", "Warm s", "Our accuracy", "LiteRT's", "Full-integer")
    print_row(
        "200 pictures",
        f"{times[0]:.1f}",
        f"{np.median(times[1:]):.1f}",
        f"{ours:.1%}",
        f"{theirs:.1%}",
        str(is_integer),
    )


def adapters(work: str, threads: int, seconds: float) -> None:
    folder, titles = str(folder_of("135M")), {"pytorch": "PyTorch, float32", "dunnock": "Dunnock, 4 bits"}
    peaks = {runtime: _probe(work, "adapters", runtime, folder, threads)["peak"] for runtime in titles}
    steppers = {runtime: adapter_stepper(runtime, folder, threads) for runtime in titles}
    times = median_seconds(
        {name: lambda _, step=step: step(*token_batch()) for name, step in steppers.items()}, {}, seconds
    )
    print_header("SmolLM2-135M, rank 8", "Seconds a step", "Ratio", "Peak MB, cold")
    for runtime, title in titles.items():
        print_row(
            title, f"{times[runtime]:.2f}", f"{times['pytorch'] / times[runtime]:.2f}x", f"{peaks[runtime] / 1e6:.0f}"
        )
    chats, file = Path(work, "chats.jsonl"), Path(work, "taught.safetensors")
    chats.write_text(
        "".join(json.dumps({"prompt": asked, "completion": said}) + "\n" for asked, said in _TAUGHT.items())
    )
    _python(work, "dunnock", "train", folder, chats, "--weights", "int4", "--epochs", 15, "-o", file, "--json")
    for asked in _TAUGHT:
        said = _python(work, "dunnock", "generate", folder, asked, "--weights", "int4", "--adapters", file, "--json")
        print(f"{asked} {said['text']}")


def swap(work: str, threads: int, seconds: float) -> None:
    model, folders = str(model_path("resnet50")), {"In memory": "", "Swapped": work}
    with tempfile.TemporaryDirectory() as other_cache:
        probed = {
            title: _probe(folder or other_cache, "swap", folder, model, threads) for title, folder in folders.items()
        }
    steps = {title: swapping_trainer(folder, model, threads).step for title, folder in folders.items()}
    times = median_seconds(
        {title: lambda _, step=step: step(*picture_batch(2)) for title, step in steps.items()}, {}, seconds
    )
    print_header("ResNet-50, Adam, batch 2", "Losses", "Seconds a step", "`memory.total` MB", "Rise MB, cold")
    for title, found in probed.items():
        losses = ", ".join(f"{loss:.6f}" for loss in found["losses"])
        print_row(title, losses, f"{times[title]:.2f}", f"{found['planned'] / 1e6:.0f}", f"{found['rise'] / 1e6:.0f}")


def main() -> None:
    jobs = {"head": head, "adapters": adapters, "swap": swap}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=list(jobs))
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    print_setting(f"Threads {options.threads}. A ratio is PyTorch's time over the row's.", "torch", "ai-edge-litert")
    for name in [options.job] if options.job else jobs:
        with tempfile.TemporaryDirectory() as work:
            jobs[name](work, options.threads, options.seconds)
        print()


if __name__ == "__main__":
    main()
