"""LoRA on a transformers model, as PEFT attaches it, in float32."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from transformers import AutoModelForCausalLM


class _Adapted(torch.nn.Module):
    def __init__(self, base: torch.nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, rank, bias=False)
        self.up = torch.nn.Linear(rank, base.out_features, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


def adapter_stepper(folder: str, rank: int, rate: float) -> Callable[[np.ndarray, np.ndarray], float]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear):
                setattr(parent, name, _Adapted(child, rank))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], rate)

    def step(tokens: np.ndarray, labels: np.ndarray) -> float:
        optimizer.zero_grad()
        logits = model(torch.from_numpy(tokens), use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(labels).flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
