"""ResNet-18 in PyTorch, on the same weights as the ONNX file."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch.nn import functional


def resnet18_stepper(weights: Mapping[str, np.ndarray], rate: float) -> Callable[[np.ndarray, np.ndarray], float]:
    """A function that takes one step of SGD on every weight, and gives the loss before it."""
    held = {name: torch.tensor(array, requires_grad="running" not in name) for name, array in weights.items()}
    optimizer = torch.optim.SGD([tensor for tensor in held.values() if tensor.requires_grad], lr=rate)

    def layer(x: torch.Tensor, conv: str, norm: str, stride: int = 1) -> torch.Tensor:
        kernel = held[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = (held[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(x, *parts, training=True)

    def forward(x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu_(), 3, 2, 1)
        for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
            stride = 2 if f"{block}.downsample.0.weight" in held else 1
            branch = layer(layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu_(), f"{block}.conv2", f"{block}.bn2")
            branch += layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
            x = branch.relu_()
        return functional.linear(x.mean((2, 3)), held["fc.weight"], held["fc.bias"])

    def step(images: np.ndarray, labels: np.ndarray) -> float:
        optimizer.zero_grad()
        loss = functional.cross_entropy(forward(torch.from_numpy(images)), torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
