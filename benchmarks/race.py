"""Races Dunnock against ONNX Runtime and OpenVINO, and checks that their outputs agree."""

from __future__ import annotations

import statistics
import sys
from importlib.util import find_spec

from benchmarks.agreement import TOLERANCE, output_error
from benchmarks.models import model_path, sample_inputs
from benchmarks.options import chosen_models, common_parser, positive
from benchmarks.report import print_header, print_row, print_setting
from benchmarks.runtimes import open_dunnock, open_onnxruntime, open_openvino
from benchmarks.turns import affinity_restored, median_seconds

CHECKED_INPUTS = 3
PEER_TITLES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def race(name: str, peers: list[str], *, backend: str, threads: int, batch: int, seconds: float) -> dict[str, float]:
    """Prints one row of the table, and returns Dunnock's error against each peer."""
    path = model_path(name)
    samples = [sample_inputs(name, batch, seed) for seed in range(CHECKED_INPUTS)]
    runners = {"dunnock": open_dunnock(path, threads, backend), "onnxruntime": open_onnxruntime(path, threads)}
    if "openvino" in peers:
        with affinity_restored():
            runners["openvino"] = open_openvino(path, threads, samples[0])

    outputs = {}
    for runtime, run in runners.items():
        with affinity_restored():
            outputs[runtime] = [run(sample) for sample in samples]
    errors = {peer: statistics.mean(map(output_error, outputs["dunnock"], outputs[peer])) for peer in peers}

    medians = median_seconds(runners, samples[0], seconds)
    print_row(
        name,
        threads,
        *(_milliseconds(medians[runtime]) for runtime in ("dunnock", *peers)),
        *(f"{medians[peer] / medians['dunnock']:.2f}x" for peer in peers),
        *(f"{errors[peer]:.1e}" for peer in peers),
    )
    return errors


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{4 if seconds < 1e-3 else 2}f}"


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--threads", type=positive, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=10, help="time to spend on each row (default: 10)")
    options = parser.parse_args()

    peers = list(PEER_TITLES)
    if find_spec("openvino") is None:
        peers.remove("openvino")
        # Its one other dependency is NumPy, so this leaves out only its telemetry.
        print("Leaving out OpenVINO: it is not installed. Run `pip install --no-deps openvino`.", file=sys.stderr)
    models = chosen_models(options)

    setting = f"Back end {options.backend}, batch {options.batch}, float32, median times."
    print_setting(f"{setting} A ratio is the peer's time over Dunnock's: above 1, Dunnock is faster.", *peers)
    columns = (
        pattern.format(PEER_TITLES[peer]) for pattern in ("{} ms", "Ratio to {}", "Error to {}") for peer in peers
    )
    print_header("Model", "Threads", "Dunnock ms", *columns)
    disagreements = []
    for name in models:
        for threads in options.threads:
            errors = race(
                name, peers, backend=options.backend, threads=threads, batch=options.batch, seconds=options.seconds
            )
            disagreements += [f"{name} (threads={threads}) with {peer}" for peer in peers if errors[peer] > TOLERANCE]
    if disagreements:
        sys.exit(f"The error is above {TOLERANCE:.0e} for {', '.join(disagreements)}.")


if __name__ == "__main__":
    main()
