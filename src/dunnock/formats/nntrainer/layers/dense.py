"""Layers whose weight is one table."""

from __future__ import annotations

from dunnock.formats.nntrainer import properties as p
from dunnock.formats.nntrainer.layers.registry import FLOAT_TYPE, WEIGHTED, Layer, builds
from dunnock.formats.nntrainer.properties import REQUIRED
from dunnock.ir.values import Value
from dunnock.ops.functions.gathering import from_start
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import broadcast_to, reshape


@builds(
    "fully_connected",
    {**WEIGHTED, "unit": (p.count, REQUIRED), "lora_rank": (p.count, None), "lora_alpha": (p.positive, None)},
)
def _fully_connected(layer: Layer) -> Value:
    x, units, rank = layer.x, layer["unit"], layer["lora_rank"]
    product = MatMul()(x, layer.weight("weight", (x.shape[3], units), is_trained=rank is None))
    result = layer.biased(product, is_trained=rank is None)
    if rank is None:
        return result
    down = layer.weight("loraA", (x.shape[3], rank), initializer="zeros")
    up = layer.weight("loraB", (rank, units), initializer="lecun_normal")
    return result + MatMul()(MatMul()(x, down), up) * float((layer["lora_alpha"] or rank) / rank)


@builds("embedding", {**WEIGHTED, "in_dim": (p.count, REQUIRED), "out_dim": (p.count, REQUIRED)})
def _embedding(layer: Layer) -> Value:
    batch, channels, height, width = layer.x.shape
    if channels != 1:
        raise layer.misfit("one channel")
    table = layer.weight("Embedding", (layer["in_dim"], layer["out_dim"]))
    return Take(0)(table, from_start(reshape(layer.x, (batch, 1, height * width)), layer["in_dim"]))


@builds(
    "weight",
    {**WEIGHTED, "dim": (p.shape, REQUIRED), "tensor_dtype": FLOAT_TYPE, "weight_name": (p.anything, "weight")},
    inputs=(0, 0),
)
def _weight(layer: Layer) -> Value:
    return broadcast_to(layer.weight(layer["weight_name"], (1, *layer["dim"])), (layer.batch, *layer["dim"]))
