"""MobileNetV2 in torchvision's layout, with seeded weights.

Under arbitrary batch-norm statistics the signal dies within a few layers, and then every runtime agrees whatever
its kernels do. So a few images are carried through the network as it is built, and each layer records theirs.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.inputs import imagenet_images
from benchmarks.network import BATCH_NORM_EPSILON, BATCH_NORM_WEIGHTS, Network

# Expansion, channels, blocks, and the stride of the first block.
STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


class _Signal(NamedTuple):
    """A tensor of the network, and its values on the calibration images."""

    name: str
    values: np.ndarray

    @property
    def channels(self) -> int:
        return self.values.shape[1]


class _SeededLayers:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.weights = {"relu6.min": np.array(0.0), "relu6.max": np.array(6.0)}
        self.net = Network(self.weights)

    def conv_norm(
        self, x: _Signal, conv: str, norm: str, channels: int, size: int = 1, stride: int = 1, groups: int = 1
    ) -> _Signal:
        depth = x.channels // groups
        kernel = self.random.normal(0, (depth * size * size) ** -0.5, (channels, depth, size, size))
        raw = _convolve(x.values, kernel, stride, groups)
        # Around a shift of 0, a deep random network magnifies rounding errors until no two runtimes agree.
        scale, shift = self.random.uniform(0.7, 1.3, channels), self.random.uniform(0.5, 2.5, channels)
        mean, variance = raw.mean((0, 2, 3)), raw.var((0, 2, 3))
        self.weights[f"{conv}.weight"] = kernel
        for part, values in zip(BATCH_NORM_WEIGHTS, (scale, shift, mean, variance)):
            self.weights[f"{norm}.{part}"] = values
        gain = scale / np.sqrt(variance + BATCH_NORM_EPSILON)
        normalized = raw * gain[:, None, None] + (shift - mean * gain)[:, None, None]
        return _Signal(self.net.conv_norm(x.name, conv, norm, stride, groups), normalized)

    def conv_norm_clip(self, x: _Signal, name: str, channels: int, **window: int) -> _Signal:
        x = self.conv_norm(x, f"{name}.0", f"{name}.1", channels, **window)
        return _Signal(self.net.add("Clip", f"{name}.2", x.name, "relu6.min", "relu6.max"), x.values.clip(0, 6))

    def inverted_residual(self, x: _Signal, block: str, expansion: int, channels: int, stride: int) -> _Signal:
        hidden = x.channels * expansion
        names = (f"{block}.conv.{layer}" for layer in range(4))
        branch = self.conv_norm_clip(x, next(names), hidden) if expansion > 1 else x
        branch = self.conv_norm_clip(branch, next(names), hidden, size=3, stride=stride, groups=hidden)
        branch = self.conv_norm(branch, next(names), next(names), channels)
        if branch.values.shape != x.values.shape:
            return branch
        return _Signal(self.net.add("Add", f"{block}.add", x.name, branch.name), x.values + branch.values)


def _convolve(x: np.ndarray, kernel: np.ndarray, stride: int, groups: int) -> np.ndarray:
    """A dense or a depthwise convolution."""
    pad = kernel.shape[-1] // 2
    padded = np.pad(x, ((0, 0), (0, 0), (pad, pad), (pad, pad)))
    windows = sliding_window_view(padded, kernel.shape[2:], axis=(2, 3))[:, :, ::stride, ::stride]
    if groups > 1:
        return np.einsum("nchwij,cij->nchw", windows, kernel[:, 0])
    return np.einsum("nchwij,ocij->nohw", windows, kernel, optimize=True)


def build_mobilenet_v2() -> onnx.ModelProto:
    layers = _SeededLayers()
    # A seed that no benchmark or test draws its inputs from.
    x = _Signal("image", imagenet_images(batch=6, seed=2**32))
    x = layers.conv_norm_clip(x, "features.0", 32, size=3, stride=2)
    blocks = [
        (expansion, channels, stride if index == 0 else 1)
        for expansion, channels, count, stride in STAGES
        for index in range(count)
    ]
    for number, block in enumerate(blocks, start=1):
        x = layers.inverted_residual(x, f"features.{number}", *block)
    x = layers.conv_norm_clip(x, f"features.{len(blocks) + 1}", 1280)
    layers.weights["classifier.1.weight"] = layers.random.normal(0, x.channels**-0.5, (1000, x.channels))
    layers.weights["classifier.1.bias"] = layers.random.normal(0, 0.1, 1000)
    return layers.net.finish("mobilenetv2", x.name, "classifier.1")
