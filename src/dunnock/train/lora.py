"""LoRA: a frozen layer gains a low-rank side path, which a snapshot merges into its weights."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.ir.errors import error
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT32, Array, TensorType
from dunnock.ir.values import Value, cast
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.sources import Input
from dunnock.ops.window import WindowAxis
from dunnock.train.checks import check_count, check_number
from dunnock.train.names import Names, check_patterns
from dunnock.train.uses import readers_of
from dunnock.train.variables import Variable, chains_of, variable_of


@dataclass(frozen=True, kw_only=True)
class LowRank:
    """LoRA adapters for the dense and convolution weights that match `weights`, scaled by `alpha` over `rank`."""

    rank: int = 8
    alpha: float | None = None
    weights: Sequence[str] = ("*",)

    def __post_init__(self) -> None:
        check_count("rank", self.rank)
        check_patterns(self.weights)
        if self.alpha is not None:
            check_number("alpha", self.alpha)


@dataclass(frozen=True)
class Lora:
    """The layer acts as if its weight were `base + down @ up * scale`."""

    base: Variable
    down: Variable
    up: Variable
    scale: float

    def first_values(self, rng: np.random.Generator) -> dict[str, Array]:
        """`up` is zero, so that training starts from the model as it is."""
        down, up = (np.zeros(part.stored_shape, FLOAT32) for part in (self.down, self.up))
        bound = 1 / math.sqrt(math.prod(down.shape[:-1]))
        return {self.down.name: rng.uniform(-bound, bound, down.shape).astype(FLOAT32), self.up.name: up}

    def merged(self, stored: Array, trained: Mapping[str, Array]) -> Array:
        down, up = trained[self.down.name], trained[self.up.name]
        return self.base.stored(self.base.held(stored) + down @ up.reshape(up.shape[-2:]) * self.scale, stored.dtype)


def _takes_adapter(weight: Value, readers: Sequence[Value]) -> bool:
    def is_plain(layer: Value) -> bool:
        is_dense = isinstance(layer.op, MatMul) and weight.rank == 2
        is_layer = is_dense or (isinstance(layer.op, Conv) and layer.op.groups == 1)
        return is_layer and layer.inputs[0] is not weight

    return bool(readers) and all(map(is_plain, readers))


def _adapter(name: str, chain: list[Value], choice: LowRank) -> Lora:
    *depth, columns = chain[-1].shape
    shapes = {"down": (*depth, choice.rank), "up": (*[1] * (len(depth) - 1), choice.rank, columns)}
    down, up = (
        Variable(f"{name} ({part})", (), Input(f"weight {name} ({part})", TensorType(FLOAT32, shape))(), False)
        for part, shape in shapes.items()
    )
    return Lora(
        variable_of(name, chain, chain[-1]), down, up, 1 if choice.alpha is None else choice.alpha / choice.rank
    )


def attach_lora(graph: Graph, names: Names, parameters: Sequence[str], choice: LowRank) -> tuple[Graph, list[Lora]]:
    """Weights that train whole are inputs by now, and so get none."""
    readers = readers_of(graph)
    allowed = {*parameters, *choice.weights}
    chains = {name: chain for name, chain in chains_of(graph).items() if name in allowed}
    chains = {name: chain for name, chain in chains.items() if _takes_adapter(chain[-1], readers[chain[-1]])}
    if not chains:
        raise error(
            "the model has no frozen float weights of dense or ungrouped convolution layers, so it takes no adapters",
            "leave the adapters out, or train the float model",
        )
    remedy = "name the float weights of dense or ungrouped convolution layers that do not train whole"
    chosen = names.choose(choice.weights, list(chains), "take no adapter", remedy)
    adapters = {chains[name][-1]: _adapter(name, chains[name], choice) for name in chosen}

    def adapt(node: Value, layer: Value) -> Value | None:
        if not isinstance(node.op, Conv | MatMul) or node.inputs[1] not in adapters:
            return None
        adapter = adapters[node.inputs[1]]
        thin = node.op(cast(layer.inputs[0], FLOAT32), adapter.down.input)
        widen = Conv((WindowAxis(1),) * len(node.op.window)) if isinstance(node.op, Conv) else node.op
        side = widen(thin if adapter.scale == 1 else thin * adapter.scale, adapter.up.input)
        adapted = layer + cast(side, layer.dtype)
        thin.origins = side.origins = adapted.origins = node.origins
        return adapted

    parts = {f"weight {part.name}": part.input for each in adapters.values() for part in (each.down, each.up)}
    return Graph(graph.inputs | parts, graph.mapped(adapt).outputs), list(adapters.values())
