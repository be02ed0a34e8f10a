"""Counts one inference's instructions on emulated Arm cores, and estimates its cycles, beside LiteRT or ONNX Runtime.

It needs Debian with gcc, gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, llvm-19, and qemu-user 7.2 to 8.2.
"""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

import dunnock
from benchmarks.arm.counting import count_peers, our_run, peer_cost
from benchmarks.arm.cycles import Cost
from benchmarks.published import FOUR_BIT_ROWS, inputs_of, path_of
from benchmarks.report import print_header, print_row
from benchmarks.runtimes import Arrays

CORES = ("cortex-a53", "cortex-a55", "cortex-a72", "cortex-a76")
MODELS = (
    *("mobilenetv2_int8", "vww_int8", "kws_int8", "mobilenetv2_uint8", "ssd_mobilenet_v1_uint8"),
    *("mlperf_vww_float", "deeplabv3", "blazeface_short_fp16", "mobilenetv2"),
    *("ic_int8", "ad_int8", "shufflenet_int8", "mnist_lstm_int8", "dtln_1_hybrid", "ultraface", "mnist"),
    *("mlperf_ad_float", "mlperf_ic_float", "mlperf_kws_float", "mnist_lstm_float", "silero_vad", "minilm"),
    *FOUR_BIT_ROWS,
)
HALF_MODELS = ("deeplabv3", "resnet18")
_MOST_ERROR = {"float32": 1e-4, "float16": 2e-2}


def _error(found: bytes, expected: Arrays) -> float:
    """Of the worst output. Integers must be the same."""
    start, worst = 0, 0.0
    for right in expected.values():
        ours = np.frombuffer(found, right.dtype, right.size, start).reshape(right.shape)
        start += right.nbytes
        error = np.linalg.norm(ours.astype(float) - right) / max(np.linalg.norm(right), 0.01 * np.sqrt(right.size))
        worst = max(worst, float(error) if np.isfinite(error) and (right.dtype.kind == "f" or not error) else np.inf)
    return worst


def _measure(name: str, path: Path, core: str, precision: str) -> tuple[Cost, float]:
    """A count means nothing if the results are wrong, so they are compared with the reference back end's."""
    inputs = inputs_of(name)
    settings = {"sr": inputs.pop("sr")} if "sr" in inputs else {}
    model = dunnock.load(path).specialize(shapes={key: x.shape for key, x in inputs.items()}, values=settings)
    cost, found = our_run(model, inputs, core, precision)
    # The reference does not round a 4-bit product's activations. The host's own kernels do, and are tested.
    expected = model.compile(backends=["cpu" if name in FOUR_BIT_ROWS else "reference"]).run(inputs)
    if (error := _error(found, expected)) > _MOST_ERROR[precision]:
        raise SystemExit(f"The export of {name} for {core} has an error of {error:.1e}.")
    return cost, error


def _print_blocks(cost: Cost, count: int) -> None:
    for block in cost.blocks[:count]:
        mix = ", ".join(f"{n} {name}" for name, n in Counter(x.split()[0] for x in block.assembly).most_common(9))
        each = block.cycles / block.executions
        print(f"    {block.cycles / cost.cycles:5.1%}, {len(block.assembly)} instructions in {each:.0f} cycles: {mix}")


def _comparison(ours: Cost, theirs: Cost) -> list[str]:
    pairs = (ours.instructions, theirs.instructions), (ours.cycles, theirs.cycles)
    return [cell for a, b in pairs for cell in (f"{a / 1e6:.4g}", f"{b / 1e6:.4g}", f"{b / a:.2f}x")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--cores", nargs="+", choices=CORES)
    parser.add_argument("--float16", action="store_true", help="compare float16 with our own float32")
    parser.add_argument("--blocks", type=int, default=0, help="how many of our hottest blocks to describe")
    options = parser.parse_args()
    names = options.models or (HALF_MODELS if options.float16 else MODELS)
    cores = options.cores or (CORES[3:] if options.float16 else CORES[2:])
    paths = {name: path for name in names if (path := path_of(name)) is not None}
    for core in [] if options.float16 else cores:
        count_peers({path: inputs_of(name) for name, path in paths.items()}, core)
    other = "In float32" if options.float16 else "Peer's"
    print_header("Model", "Core", "M instructions", other, "Ratio", "M cycles, estimated", other, "Ratio", "Error")
    for name, path in paths.items():
        for core in cores:
            ours, error = _measure(name, path, core, "float16" if options.float16 else "float32")
            theirs = _measure(name, path, core, "float32")[0] if options.float16 else peer_cost(path, core)
            print_row(name, core, *_comparison(ours, theirs), f"{error:.0e}")
            _print_blocks(ours, options.blocks)


if __name__ == "__main__":
    main()
