"""Races ResNet-50 in bfloat16 against OpenVINO's, and sets both against the float32 result."""

from __future__ import annotations

import statistics
import sys

from benchmarks.agreement import output_error
from benchmarks.models import model_path, sample_inputs
from benchmarks.report import milliseconds, print_header, print_row, print_setting
from benchmarks.runtimes import open_dunnock, open_onnxruntime, open_openvino
from benchmarks.turns import affinity_restored, median_seconds
from dunnock.backends.cpu.jit.targets import host_target


def main() -> None:
    if not host_target().unit.has_bfloat_dot:
        sys.exit("This CPU has no bfloat16 dot product.")
    path, samples = model_path("resnet50"), [sample_inputs("resnet50", 1, seed) for seed in range(3)]
    exact = open_onnxruntime(path, 1)
    print_setting("The ratio is OpenVINO's median time over Dunnock's. Errors are against ONNX Runtime.", "openvino")
    print_header("Threads", "Dunnock ms", "OpenVINO ms", "Ratio", "Dunnock's error", "OpenVINO's error")
    for threads in (1, 2):
        with affinity_restored():
            runners = {
                "dunnock": open_dunnock(path, threads, "cpu", "bfloat16"),
                "openvino": open_openvino(path, threads, samples[0], "bf16"),
            }
            errors = [statistics.fmean(output_error(run(x), exact(x)) for x in samples) for run in runners.values()]
        own, peer = median_seconds(runners, samples[0], 10).values()
        print_row(threads, milliseconds(own), milliseconds(peer), f"{peer / own:.2f}x", *(f"{e:.1e}" for e in errors))


if __name__ == "__main__":
    main()
