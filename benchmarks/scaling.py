"""How the time grows with the batch, and with the size of a picture."""

from __future__ import annotations

import argparse
from functools import partial

import dunnock
from benchmarks.models import sample_inputs
from benchmarks.published import ocr_inputs, path_of
from benchmarks.report import milliseconds, print_header, print_row, print_setting
from benchmarks.runtimes import Arrays, Runner
from benchmarks.turns import median_seconds


def _repeat(run: Runner, inputs: Arrays, count: int, _: Arrays) -> Arrays:
    return [run(inputs) for _ in range(count)][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    seconds = parser.parse_args().seconds
    print_setting("Median times of one session at two sizes, taking turns.")
    print_header("Model", "Threads", "Small ms", "Large ms", "Growth in work", "Growth in time")
    for name, growth, inputs in [
        ("resnet18", 16, [sample_inputs("resnet18", batch) for batch in (1, 16)]),
        ("ppocr_v4_det", 10, [ocr_inputs(320, 320), ocr_inputs(800, 1280)]),
    ]:
        for threads in (1, 2):
            run = dunnock.load(path_of(name)).compile(backends=["cpu"], threads=threads).run
            # Equal work on both sides, so that a noisy second weighs the same on each.
            runners = {"small": partial(_repeat, run, inputs[0], growth), "large": partial(_repeat, run, inputs[1], 1)}
            all_small, large = median_seconds(runners, {}, seconds).values()
            small = all_small / growth
            print_row(name, threads, milliseconds(small), milliseconds(large), f"{growth}x", f"{large / small:.1f}x")


if __name__ == "__main__":
    main()
