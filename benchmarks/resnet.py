"""ResNet-18 and ResNet-50, from timm's published weights."""

from __future__ import annotations

import itertools

import onnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from benchmarks.network import Network


def build_resnet(name: str) -> onnx.ModelProto:
    net = Network(load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")))
    x = net.add("Relu", "act1", net.conv_norm("image", "conv1", "bn1", stride=2))
    x = net.add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in range(1, 5):
        for index in itertools.count():
            block = f"layer{stage}.{index}"
            if f"{block}.conv1.weight" not in net.weights:
                break
            x = _residual_block(net, x, block, stride=2 if stage > 1 and index == 0 else 1)
    return net.finish(name, x, "fc")


def _residual_block(net: Network, x: str, block: str, stride: int) -> str:
    # The first 3x3 convolution takes the stride, which in a bottleneck is the second of three.
    strides = (1, stride, 1) if f"{block}.conv3.weight" in net.weights else (stride, 1)
    branch = x
    for layer, layer_stride in enumerate(strides, start=1):
        branch = net.conv_norm(branch, f"{block}.conv{layer}", f"{block}.bn{layer}", layer_stride)
        if layer < len(strides):
            branch = net.add("Relu", f"{block}.act{layer}", branch)
    if f"{block}.downsample.0.weight" in net.weights:
        x = net.conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
    return net.add("Relu", f"{block}.act{len(strides)}", net.add("Add", f"{block}.add", branch, x))
