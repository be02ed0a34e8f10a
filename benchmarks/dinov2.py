"""Exports DINOv2-small from its published weights. Needs torch and transformers."""

from __future__ import annotations

import warnings
from pathlib import Path

from benchmarks.models import BUILT_MODELS


def dinov2_path() -> Path:
    path = BUILT_MODELS / "dinov2-small.onnx"
    if path.is_file():
        return path
    import torch
    from transformers import AutoModel

    class Features(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="eager")

        def forward(self, image: torch.Tensor) -> torch.Tensor:
            return self.model(image).last_hidden_state

    BUILT_MODELS.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(1, 3, 224, 224),)
        torch.onnx.export(Features().eval(), example, partial, input_names=["image"], dynamo=False)
    return partial.replace(path)
