"""LoRA: a frozen layer gains a low-rank side path, which a snapshot merges into float weights."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dunnock.formats.adapters import DOWN, UP
from dunnock.ir.errors import Problem, error, quoted, raise_any
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.module import Module
from dunnock.ir.types import FLOAT32, Array, TensorType
from dunnock.ir.values import Constant, Value, cast
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.sources import Input
from dunnock.ops.window import WindowAxis
from dunnock.train.adaptable import Adaptable, adaptable_weights
from dunnock.train.checks import check_count, check_number
from dunnock.train.names import Names, check_patterns
from dunnock.train.variables import Variable, with_weights


@dataclass(frozen=True)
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
    """The layers act as if the weight `name` were greater by `down @ up * scale`."""

    name: str
    down: Variable
    up: Variable
    scale: float

    def first_values(self, rng: np.random.Generator) -> dict[str, Array]:
        """`up` is zero, so that training starts from the model as it is."""
        down, up = (np.zeros(part.stored_shape, FLOAT32) for part in (self.down, self.up))
        bound = 1 / math.sqrt(math.prod(down.shape[:-1]))
        return {self.down.name: rng.uniform(-bound, bound, down.shape).astype(FLOAT32), self.up.name: up}

    def pair(self, trained: Mapping[str, Array]) -> tuple[Array, Array]:
        up = trained[self.up.name]
        return trained[self.down.name].copy(), up.reshape(up.shape[-2:]).copy()


def _adapter(name: str, weight: Adaptable, choice: LowRank) -> Lora:
    *depth, columns = weight.shape
    shapes = {"down": (*depth, choice.rank), "up": (*[1] * (len(depth) - 1), choice.rank, columns)}
    down, up = (
        Variable(f"{name} ({part})", (), Input(f"weight {name} ({part})", TensorType(FLOAT32, shape))(), False)
        for part, shape in shapes.items()
    )
    return Lora(name, down, up, 1 if choice.alpha is None else choice.alpha / choice.rank)


def _with_side_paths(graph: Graph, paths: Iterable[tuple[Adaptable, Value, Value]], scale: float) -> Graph:
    layers = {layer.result: (layer, down, up) for weight, down, up in paths for layer in weight.layers}
    copies: dict[Value, Value] = {}

    def moved(x: Value, moves: Sequence[Value]) -> Value:
        return functools.reduce(lambda value, move: move.op(value), moves, x)

    def adapt(node: Value, copy: Value) -> Value:
        copies[node] = copy
        if node in layers:
            layer, down, up = layers[node]
            product, source = layer.product, copies[layer.source]
            thin = product(moved(cast(source, FLOAT32), layer.before), down)
            widen = Conv((WindowAxis(1),) * len(product.window)) if isinstance(product, Conv) else product
            side = moved(widen(thin if scale == 1 else thin * scale, up), layer.after)
            copies[node] = copy + cast(side, copy.dtype)
            for fresh in ancestry([copies[node]], stop=(copy, source, down, up)):
                fresh.origins = node.origins
        return copies[node]

    return graph.mapped(adapt)


def attach_lora(graph: Graph, names: Names, parameters: Sequence[str], choice: LowRank) -> tuple[Graph, list[Lora]]:
    allowed = {*parameters, *choice.weights}
    weights = {name: each for name, each in adaptable_weights(graph).items() if name in allowed or each.base is None}
    if not weights:
        raise error(
            "the model has no frozen weights of dense or ungrouped convolution layers, so it takes no adapters",
            "leave the adapters out",
        )
    remedy = "name the weights of dense or ungrouped convolution layers that do not train whole"
    chosen = names.choose(choice.weights, list(weights), "take no adapter", remedy)
    adapters = [_adapter(name, weights[name], choice) for name in chosen]
    paths = [(weights[each.name], each.down.input, each.up.input) for each in adapters]
    parts = {f"weight {part.name}": part.input for each in adapters for part in (each.down, each.up)}
    return Graph(graph.inputs | parts, _with_side_paths(graph, paths, adapters[0].scale).outputs), adapters


def _problems(weights: Mapping[str, Adaptable], pairs: Mapping[str, tuple[Array, Array]]) -> Iterator[Problem]:
    remedy = "give the model that the adapters were trained for"
    if unknown := [name for name in pairs if name not in weights]:
        yield Problem(cause=f"the model has no layer with the weight {quoted(unknown[:3])}", remedy=remedy)
    shapes = {name: (*down.shape[:-1], up.shape[-1]) for name, (down, up) in pairs.items() if name in weights}
    for name in [name for name, shape in shapes.items() if shape != weights[name].shape][:3]:
        cause = f"the adapter of {name!r} is for the shape {list(shapes[name])}, not {list(weights[name].shape)}"
        yield Problem(cause=cause, remedy=remedy)


def with_pairs(module: Module, pairs: Mapping[str, tuple[Array, Array]], scale: float) -> Module:
    """Rounding would lose most of an adapter, so that of a quantised weight stays a side path."""
    weights = adaptable_weights(module.graph)
    raise_any(_problems(weights, pairs))
    merged, added, paths = {}, dict[str, Array](), []
    for name, (down, up) in pairs.items():
        if (base := weights[name].base) is not None:
            stored = module.weights[name]
            merged[name] = base.stored(base.held(stored) + down @ up * scale, stored.dtype)
            continue
        stem = next(
            each for each in (name + "'" * count for count in itertools.count()) if each + UP not in module.weights
        )
        own = {stem + DOWN: down, stem + UP: (up * scale).reshape(*[1] * (down.ndim - 2), *up.shape)}
        added |= (own := {key: np.array(array, FLOAT32, order="C") for key, array in own.items()})
        paths.append((weights[name], Constant(own[stem + DOWN], stem + DOWN)(), Constant(own[stem + UP], stem + UP)()))
    if paths:
        module = replace(module, graph=_with_side_paths(module.graph, paths, 1), weights=module.weights | added)
    return with_weights(module, merged)
