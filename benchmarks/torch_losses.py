"""The jobs of `loss_jobs` in PyTorch, beside our losses."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from benchmarks.loss_jobs import JOBS, RATE, STEPS, batch_of, our_losses

Tensors = dict[str, torch.Tensor]


def _conv(w: Tensors, x: torch.Tensor, name: str, **options: int) -> torch.Tensor:
    return F.conv2d(x, w[f"{name}.weight"], w[f"{name}.bias"], **options)


def _block(w: Tensors, x: torch.Tensor, name: str, stride: int = 1) -> torch.Tensor:
    x = _conv(w, x, name, padding=1, stride=stride)
    return F.relu(F.batch_norm(x, None, None, w[f"{name}.gain"], w[f"{name}.shift"], training=True))


def unet(w: Tensors, images: torch.Tensor, labels: Tensors) -> torch.Tensor:
    top = _block(w, images, "down")
    wide = F.conv_transpose2d(_block(w, F.max_pool2d(top, 2), "bottom"), w["widen.weight"], w["widen.bias"], stride=2)
    chance, mask = _conv(w, _block(w, torch.cat([top, wide], 1), "up"), "scores")[:, 0].sigmoid(), labels["mask"]
    return (1 - (2 * (chance * mask).sum((1, 2)) + 1) / ((chance + mask).sum((1, 2)) + 1)).mean()


def detector(w: Tensors, images: torch.Tensor, labels: Tensors) -> torch.Tensor:
    features = _block(w, _block(w, images, "first", 2), "second", 2)
    classes, boxes = (_conv(w, features, f"{name}_head").flatten(2) for name in ("classes", "boxes"))
    misses = F.smooth_l1_loss(boxes.transpose(1, 2), labels["boxes"], reduction="none").sum(2)
    return F.cross_entropy(classes, labels["classes"]) + (misses * (labels["classes"] > 0)).mean()


def their_losses(job: str) -> list[float]:
    weights = {
        name: torch.tensor(x, requires_grad=True) for name, x in JOBS[job][0]().weights.items() if x.dtype.kind == "f"
    }
    optimizer, losses = torch.optim.Adam(weights.values(), RATE), []
    for images, labels in (batch_of(job, step) for step in range(STEPS)):
        optimizer.zero_grad()
        tensors = {name: torch.tensor(label) for name, label in labels.items()}
        (loss := {"unet": unet, "detector": detector}[job](weights, torch.tensor(images), tensors)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    for name in JOBS:
        for title, losses in (("PyTorch", their_losses(name)), ("Dunnock", our_losses(name))):
            print(name, title, [round(loss, 6) for loss in losses])
