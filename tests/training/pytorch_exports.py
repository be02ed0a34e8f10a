"""Writes stored/traced.onnx and stored/dynamo.onnx: one network, by both of PyTorch's exporters.

python -m tests.training.pytorch_exports  (needs torch and onnxscript)
"""

import json
from pathlib import Path

import onnx
import torch
from torch import nn

from dunnock.formats.onnx.torch_scopes import SCOPES

TOKENS, WIDTH = 17, 8


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH, bias=False)
        self.rms = RmsNorm()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH, bias=False))
        self.scale = nn.Parameter(torch.full((WIDTH,), 0.5))
        self.register_buffer("causal", torch.ones(TOKENS, TOKENS).tril())
        self.register_buffer("rotary", (torch.arange(TOKENS)[:, None] * torch.rand(WIDTH)).cos())

    def forward(self, x):
        h = self.norm(x)
        scores = (self.query(h) * self.rotary) @ self.key(h).transpose(1, 2) / 3 + (1 - self.causal) * -1e4
        return x + self.scale * self.mlp(self.rms(scores.softmax(-1) @ h))


class Network(nn.Module):
    """Its buffers and literals have names that give nothing away."""

    def __init__(self):
        super().__init__()
        self.register_buffer("a", torch.rand(1, 3, 1, 1))
        self.register_buffer("b", torch.rand(1, 3, 1, 1) + 1)
        self.register_buffer("c", (torch.arange(TOKENS)[:, None] * torch.rand(WIDTH)).sin())
        self.stem = nn.Sequential(nn.Conv2d(3, WIDTH, 3, padding=1), nn.PReLU(WIDTH))
        self.groups = nn.GroupNorm(2, WIDTH)
        self.instances = nn.InstanceNorm2d(WIDTH)
        self.up = nn.ConvTranspose2d(WIDTH, WIDTH, 1)
        self.first = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.places = nn.Parameter(torch.randn(1, TOKENS, WIDTH))
        self.blocks = nn.ModuleList([Block()])
        self.fc = nn.Linear(WIDTH, 3)

    def forward(self, x):
        x = self.stem((x - self.a) * self.b)
        x = nn.functional.conv2d(x, torch.ones(WIDTH, 1, 3, 3) / 9, padding=1, groups=WIDTH)
        x = self.up(self.instances(self.groups(x).tanh())).flatten(2).transpose(1, 2)
        x = torch.cat([self.first.expand(x.shape[0], -1, -1), x], 1) + self.places + self.c
        return self.fc(self.blocks[0](x)).mean(1) * torch.tensor([1.3, 2.2, 0.7])


def main():
    torch.manual_seed(0)
    folder = Path(__file__).with_name("stored")
    network = Network().eval()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += torch.randn_like(parameter) * 0.1
    x = torch.randn(4, 3, 4, 4)
    labels = torch.tensor([0, 1, 2, 0])
    for name, options in (("traced", {"dynamo": False, "opset_version": 14}), ("dynamo", {"external_data": False})):
        path = folder / f"{name}.onnx"
        torch.onnx.export(network, (x[:1],), path, input_names=["x"], **options)
        model = onnx.load(path)
        for node in model.graph.node:  # The others are stack traces.
            kept = {entry.key: entry.value for entry in node.metadata_props if entry.key == SCOPES}
            onnx.helper.set_metadata_props(node, kept)
        model.graph.ClearField("metadata_props")
        onnx.save(model, path)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.05)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}
    recorded = {"x": x.tolist(), "labels": labels.tolist(), "losses": losses, "parameters": sizes}
    (folder / "pytorch.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
