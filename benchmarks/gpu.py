"""Races the OpenCL back end against PyTorch's eager mode, in float32. Both take and give arrays on the host."""

from __future__ import annotations

import argparse
import os

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

import dunnock
from benchmarks.agreement import TOLERANCE, output_error
from benchmarks.models import model_path, sample_inputs
from benchmarks.options import positive
from benchmarks.report import milliseconds, print_header, print_row, print_setting
from benchmarks.runtimes import Arrays, Runner
from benchmarks.turns import median_seconds
from dunnock.backends.opencl.device import choose_device

_OPERATORS = {
    "Conv": lambda a, x, w: functional.conv2d(x, w, None, a["strides"], a["pads"][:2], 1, a["group"]),
    "BatchNormalization": lambda a, x, gain, bias, *stored: functional.batch_norm(
        x, *stored, gain, bias, eps=a["epsilon"]
    ),
    "Relu": lambda a, x: x.relu_(),
    "Clip": lambda a, x, *_: functional.relu6(x, inplace=True),
    "Add": lambda a, x, y: x + y,
    "MaxPool": lambda a, x: functional.max_pool2d(x, a["kernel_shape"], a["strides"], a["pads"][:2]),
    "GlobalAveragePool": lambda a, x: functional.adaptive_avg_pool2d(x, 1),
    "Flatten": lambda a, x: x.flatten(1),
    "Gemm": lambda a, x, w, b: functional.linear(x, w, b),
}


def open_pytorch(name: str, device: str) -> Runner:
    """The calls that torchvision's modules make, on the file's weights."""
    graph = onnx.load(model_path(name)).graph
    weights = {each.name: torch.tensor(numpy_helper.to_array(each), device=device) for each in graph.initializer}
    calls = [
        (
            _OPERATORS[n.op_type],
            {a.name: helper.get_attribute_value(a) for a in n.attribute},
            list(n.input),
            n.output[0],
        )
        for n in graph.node
    ]

    @torch.inference_mode()
    def run(inputs: Arrays) -> dict[str, np.ndarray]:
        held = weights | {"image": torch.from_numpy(inputs["image"]).to(device)}
        for function, attributes, sources, result in calls:
            held[result] = function(attributes, *map(held.get, sources))
        return {"logits": held["logits"].cpu().numpy()}

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="", help="the OpenCL device's number, or a part of its name")
    parser.add_argument("--batches", type=positive, nargs="+", default=[1, 32])
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--untuned", action="store_true")
    options = parser.parse_args()
    os.environ["DUNNOCK_OPENCL_TUNE"] = "0" if options.untuned else "1"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    ours = choose_device(options.device)
    if ours.is_gpu and not torch.cuda.is_available():
        parser.error(f"PyTorch cannot use {ours.name}, so there is no fair race")
    theirs = "cuda" if ours.is_gpu else "cpu"
    print_setting(f"Dunnock on {ours.name}, PyTorch on {theirs}. A ratio is PyTorch's time over Dunnock's.", "torch")
    print_header("Model", "Batch", "Dunnock ms", "PyTorch ms", "Ratio", "Error")
    for name in ("resnet50", "mobilenetv2"):
        for batch in options.batches:
            session, inputs = (
                dunnock.load(model_path(name)).compile(backends=[f"opencl:{options.device}"]),
                sample_inputs(name, batch),
            )
            runners = {"dunnock": session.run, "pytorch": open_pytorch(name, theirs)}
            error = output_error(*(run(inputs) for run in runners.values()))
            own, peer = median_seconds(runners, inputs, options.seconds).values()
            print_row(name, batch, milliseconds(own), milliseconds(peer), f"{peer / own:.2f}x", f"{error:.1e}")
            if error > TOLERANCE:
                raise SystemExit(f"The error is above {TOLERANCE}.")


if __name__ == "__main__":
    main()
