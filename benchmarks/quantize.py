"""Quantises MNIST's network and ResNet-18, and measures what the saved files lose and gain."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import dunnock
from benchmarks.agreement import output_error
from benchmarks.digits import DIGITS, percent_correct, read_digits
from benchmarks.dinov2 import dinov2_path
from benchmarks.models import imagenet_photo, model_path
from benchmarks.options import positive
from benchmarks.recordings import PHOTOS, RECORDINGS
from benchmarks.report import milliseconds, print_header, print_row, print_setting
from benchmarks.runtimes import Arrays, open_dunnock
from benchmarks.turns import median_seconds

CALIBRATION_DIGITS, CALIBRATION_CROPS = 200, 16


def quantized_file(name: str, batches: Iterable[Arrays], folder: Path) -> Path:
    reports: list[dunnock.QuantizationReport] = []
    path = folder / f"{name}.onnx"
    dunnock.quantize(dunnock.load(model_path(name)), batches, report=reports.append).save(path)
    layers = reports[0].layers
    print_row(f"{name}: layers in 8 bits", 0, f"{sum(layer.reason is None for layer in layers)} of {len(layers)}", "")
    before, after = model_path(name).stat().st_size, path.stat().st_size
    print_row(f"{name}: file, kB", f"{before / 1e3:,.0f}", f"{after / 1e3:,.0f}", f"{after / before:.1%} of the size")
    return path


def measure_mnist(folder: Path) -> None:
    digits, labels = read_digits()
    paths = model_path("mnist"), quantized_file("mnist", digits[:CALIBRATION_DIGITS], folder)
    before, after = (percent_correct(open_dunnock(path, 1, "cpu"), digits, labels) for path in paths)
    print_row(f"mnist: % right of {len(digits):,}", f"{before:.2f}", f"{after:.2f}", f"{after - before:+.2f} points")


def measure_resnet(folder: Path, thread_counts: list[int], seconds: float) -> None:
    # Parts of the astronaut, so that the cat is new to the quantiser.
    crops = ({"image": imagenet_photo(1 + len(PHOTOS) * index)} for index in range(CALIBRATION_CROPS))
    paths = {"float": model_path("resnet18"), "8 bits": quantized_file("resnet18", crops, folder)}
    cat = {"image": imagenet_photo(0)}
    before, after = (open_dunnock(path, 1, "cpu")(cat) for path in paths.values())
    names = (RECORDINGS / "imagenet_labels.txt").read_text().splitlines()[1:]
    classes = (names[outputs["logits"].argmax()] for outputs in (before, after))
    print_row("resnet18: top class of the cat", *classes, f"logits {output_error(after, before):.1%} off")
    for threads in thread_counts:
        runners = {title: open_dunnock(path, threads, "cpu") for title, path in paths.items()}
        slow, fast = median_seconds(runners, cat, seconds).values()
        print_row(f"resnet18: ms, {threads} thread(s)", milliseconds(slow), milliseconds(fast), f"{slow / fast:.2f}x")


def measure_dinov2() -> None:
    """The search's time, with no kernel cached."""
    model, reports = dunnock.load(dinov2_path()), []
    with tempfile.TemporaryDirectory() as os.environ["DUNNOCK_CACHE_DIR"]:
        start = time.perf_counter()
        dunnock.quantize(model, [{"image": imagenet_photo(seed)} for seed in range(8)], report=reports.append)
        seconds = time.perf_counter() - start
    count = f"{sum(layer.reason is None for layer in reports[0].layers)} of {len(reports[0].layers)} layers"
    print_row("dinov2-small: 8 pictures", "", f"{count}, in {seconds:.0f} s", f"features {reports[0].error:.1%} off")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=positive, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=10, help="time to spend on each timing (default: 10)")
    parser.add_argument("--dinov2", action="store_true", help="time the search too; needs torch and transformers")
    options = parser.parse_args()
    if absent := [folder for folder in (DIGITS, RECORDINGS) if not folder.is_dir()]:
        sys.exit(f"This needs the samples in {absent[0]}, which is absent.")

    print_setting(
        f"Back end cpu, batch 1, median times. Calibrated on the first {CALIBRATION_DIGITS} digits, without their "
        f"labels, and on {CALIBRATION_CROPS} parts of a photo that has no cat in it."
    )
    print_header("Measure", "Float", "8 bits", "Change")
    with tempfile.TemporaryDirectory() as folder:
        measure_mnist(Path(folder))
        measure_resnet(Path(folder), options.threads, options.seconds)
    if options.dinov2:
        measure_dinov2()


if __name__ == "__main__":
    main()
