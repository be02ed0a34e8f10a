"""Times ONNX's NonMaxSuppression by itself, as a whole run of a session, beside ONNX Runtime."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from benchmarks.options import positive
from benchmarks.report import print_header, print_row, print_setting
from benchmarks.runtimes import Arrays, open_dunnock, open_onnxruntime
from benchmarks.turns import median_seconds

NO_LIMIT = 2**63 - 1
IOU_THRESHOLD, SCORE_THRESHOLD = 0.45, 0.25
PICTURE_SIDE, BOX_SIDE = 320, 60


class Workload(NamedTuple):
    boxes: int
    classes: int
    max_per_class: int
    passing: float
    """The share of the scores that pass the threshold."""


WORKLOADS = (
    Workload(2100, 1, 300, 0.2),
    Workload(8400, 1, 300, 1),
    Workload(8400, 1, NO_LIMIT, 0.2),
    Workload(8400, 80, NO_LIMIT, 0.0002),
    Workload(8400, 80, 300, 0.01),
    Workload(8400, 80, 20, 1),
)


def model_of(workload: Workload) -> onnx.ModelProto:
    return onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        nms (float[1, {workload.boxes}, 4] boxes, float[1, {workload.classes}, {workload.boxes}] scores)
            => (int64[kept, 3] selected)
        <int64[1] most = {{{workload.max_per_class}}}, float[1] iou = {{{IOU_THRESHOLD}}},
         float[1] least = {{{SCORE_THRESHOLD}}}>
        {{ selected = NonMaxSuppression(boxes, scores, most, iou, least) }}""")


def inputs_of(workload: Workload) -> Arrays:
    rng = np.random.default_rng(0)
    corners = rng.random((1, workload.boxes, 2), np.float32) * PICTURE_SIDE
    draws = rng.random((1, workload.classes, workload.boxes), np.float32)
    scores = draws + np.float32(SCORE_THRESHOLD - 1 + workload.passing)
    return {"boxes": np.concatenate([corners, corners + BOX_SIDE], 2), "scores": scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=positive, default=1)
    threads = parser.parse_args().threads
    print_setting(f"Threads {threads}. Median microseconds.", "onnxruntime")
    print_header("Boxes", "Classes", "Most a class", "Passing", "Kept", "Dunnock", "ONNX Runtime", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        for number, workload in enumerate(WORKLOADS):
            path, inputs = Path(folder, f"{number}.onnx"), inputs_of(workload)
            onnx.save(model_of(workload), path)
            runners = {"ours": open_dunnock(path, threads, "cpu"), "theirs": open_onnxruntime(path, threads)}
            found, expected = (run(inputs)["selected"] for run in runners.values())
            np.testing.assert_array_equal(found, expected)
            ours, theirs = median_seconds(runners, inputs, 1).values()
            limit = "all" if workload.max_per_class == NO_LIMIT else workload.max_per_class
            sizes = workload.boxes, workload.classes, limit, f"{workload.passing:.2%}", len(found)
            print_row(*map(str, sizes), f"{ours * 1e6:.0f}", f"{theirs * 1e6:.0f}", f"{theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
