"""MiniLM under a mean-pooled head in PyTorch, on the weights of the ONNX file."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch.nn import functional

_HEADS, _LAYERS, _EPSILON = 12, 6, 1e-12


def minilm_stepper(weights: Mapping[str, np.ndarray], rate: float) -> Callable[..., float]:
    held = {name: torch.tensor(a, requires_grad=True) for name, a in weights.items() if a.dtype.kind == "f" and a.ndim}
    optimizer = torch.optim.SGD(held.values(), lr=rate)

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        parts = (held[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(x, x.shape[-1:], *parts, _EPSILON)

    def forward(input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor) -> torch.Tensor:
        # The exporter numbered the matrices in the order of their use.
        matrices = iter(sorted(name for name in held if name.startswith("onnx::MatMul")))

        def dense(x: torch.Tensor, name: str) -> torch.Tensor:
            return x @ held[next(matrices)] + held[f"{name}.bias"]

        places = {"word": input_ids, "token_type": token_type_ids, "position": torch.arange(input_ids.shape[1])}
        x = norm(sum(held[f"embeddings.{kind}_embeddings.weight"][at] for kind, at in places.items()), "embeddings")
        for layer in (f"encoder.layer.{number}" for number in range(_LAYERS)):
            parts = [dense(x, f"{layer}.attention.self.{part}") for part in ("query", "key", "value")]
            heads = (part.unflatten(-1, (_HEADS, -1)).transpose(1, 2) for part in parts)
            mixed = functional.scaled_dot_product_attention(*heads, attention_mask[:, None, None].bool())
            x = x + dense(mixed.transpose(1, 2).flatten(2), f"{layer}.attention.output.dense")
            x = norm(x, f"{layer}.attention.output")
            wide = functional.gelu(dense(x, f"{layer}.intermediate.dense"))
            x = norm(x + dense(wide, f"{layer}.output.dense"), f"{layer}.output")
        pooled = (x * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        return functional.linear(pooled, held["head.weight"], held["head.bias"])

    def step(inputs: Mapping[str, np.ndarray], labels: np.ndarray) -> float:
        optimizer.zero_grad()
        logits = forward(**{name: torch.from_numpy(array) for name, array in inputs.items()})
        loss = functional.cross_entropy(logits, torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
