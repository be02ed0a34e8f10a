"""Races Dunnock against each of ONNX Runtime, OpenVINO and LiteRT that opens the file, and checks its outputs."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks.models import NAMES
from benchmarks.options import chosen_models, common_parser, positive
from benchmarks.oracles import Agreement, judge
from benchmarks.published import DETECTOR, OTHER_NAMES, inputs_of, path_of
from benchmarks.report import milliseconds, print_header, print_row, print_setting
from benchmarks.runtimes import Arrays, Runner, open_dunnock, open_litert, open_onnxruntime, open_openvino
from benchmarks.turns import affinity_restored, median_seconds

PEER_TITLES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "ai-edge-litert": "LiteRT"}


def open_peers(path: Path, peers: list[str], threads: int, inputs: Arrays) -> dict[str, Runner]:
    if path.suffix == ".tflite":
        runners = {"ai-edge-litert": open_litert(path, threads)}
    else:
        runners = {"onnxruntime": open_onnxruntime(path, threads)}
    if "openvino" in peers:
        try:
            with affinity_restored():
                runners["openvino"] = open_openvino(path, threads, inputs)
        except Exception as failure:  # Its front ends' errors share no base.
            reason = " ".join(str(failure).split())
            print(f"OpenVINO does not open {path.name}: {reason[-200:]}", file=sys.stderr)
    return runners


def race(name: str, peers: list[str], *, backend: str, threads: int, batch: int, seconds: float) -> Agreement | None:
    """Prints one row of the table."""
    path, inputs = path_of(name), inputs_of(name, batch)
    ours = open_dunnock(path, threads, f"{backend},cpu" if name == DETECTOR and backend != "cpu" else backend)
    agreement = judge(name, ours, batch) if name in NAMES else None
    medians = median_seconds({"dunnock": ours} | open_peers(path, peers, threads, inputs), inputs, seconds)
    print_row(
        name,
        threads,
        *(milliseconds(medians[runtime]) if runtime in medians else "-" for runtime in ("dunnock", *peers)),
        f"{min(medians[peer] for peer in peers if peer in medians) / medians['dunnock']:.2f}x",
        f"{agreement.error:.1e} ({agreement.limit:.1e})" if agreement else "-",
    )
    return agreement


def main() -> None:
    parser = common_parser(__doc__, (*NAMES, *OTHER_NAMES))
    parser.add_argument("--threads", type=positive, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=10, help="time to spend on each row (default: 10)")
    options = parser.parse_args()

    peers = list(PEER_TITLES)
    if find_spec("openvino") is None:
        peers.remove("openvino")
        # Its one other dependency is NumPy, so this leaves out only its telemetry.
        print("Leaving out OpenVINO: it is not installed. Run `pip install --no-deps openvino`.", file=sys.stderr)
    models = chosen_models(options)

    print_setting(
        f"Back ends {options.backend}, batch {options.batch}, each model in its own types, median times. The ratio is "
        "the fastest peer's time over Dunnock's. A dash is a peer that does not open the file. The error is against "
        "LiteRT for TFLite files and ONNX Runtime for others, but minilm_int8's is against minilm.",
        *peers,
    )
    print_header(
        "Model", "Threads", "Dunnock ms", *(f"{PEER_TITLES[peer]} ms" for peer in peers), "Ratio", "Error (limit)"
    )
    disagreements = []
    for name in models:
        for threads in options.threads:
            agreement = race(
                name, peers, backend=options.backend, threads=threads, batch=options.batch, seconds=options.seconds
            )
            if agreement and not agreement.holds:
                disagreements.append(f"{name} (threads={threads})")
    if disagreements:
        sys.exit(f"The error is above its limit for {', '.join(disagreements)}.")


if __name__ == "__main__":
    main()
