"""Decides which tensors are stored in 8 bits, and which of them must share a scale."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Elementwise, Value, data_of, is_call, scalar_of
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.composites.quantization import Dequantize
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import BroadcastTo, Concat, Pad, Reshape, Slice, Transpose
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.reduction import Reduce
from dunnock.passes.idioms import Activation, Resize
from dunnock.quantization.layers import Layer, Readers, clamped_by
from dunnock.quantization.preparing import quantized_part

_MOST_SHARED_RATIO = 8
_LARGEST_CONSTANT = 1e4
"""A larger one is a mask, which no scale could hold beside the scores."""


class Reach(Enum):
    """Which tensors are stored in 8 bits."""

    LEAN = auto()
    """Those on their way into a quantised layer."""
    FUSED = auto()
    """A convolution's result too, since other runtimes have no integer kernel for one that gives floats."""
    FULL = auto()
    """All that an integer kernel can make."""


@dataclass(frozen=True)
class Regions:
    layers: Sequence[Layer]
    groups: dict[Value, tuple[Value, ...]]
    """Each tensor that is stored in 8 bits, and all that share its scale."""
    results: set[Value]
    """Those that are made in 8 bits. The rest are float tensors with an 8-bit copy."""
    readers: set[Value]
    """The nodes that read such a copy."""


@dataclass(frozen=True)
class _Link:
    """A step between layers that can work in 8 bits, from the node `first` to the node `last`."""

    first: Value
    last: Value
    sources: tuple[Value, ...]
    keeps_scale: bool


def plan_regions(
    graph: Graph, layers: Sequence[Layer], reaches: Mapping[Value, float], reach: Reach, ends: Collection[Value]
) -> Regions:
    """`reaches` are the largest magnitudes of the tensors that have been calibrated. `ends` are stored in any case."""
    stored = dict.fromkeys([*(layer.source for layer in layers), *ends])
    results = {layer.result for layer in layers}
    at_hand = results | stored.keys() | {node for node in graph.nodes if isinstance(node.op, Dequantize)}
    links = _reachable_links(graph, layers, at_hand, {} if reach == Reach.FULL else reaches, reach)
    if reach != Reach.LEAN:
        stored |= {each.result: None for each in layers if reach == Reach.FULL or isinstance(each.product.op, Conv)}
    if reach == Reach.FULL:
        stored |= dict.fromkeys(link.last for link in links)
    needed = []
    for link in reversed(links):
        if link.last in stored:
            stored |= dict.fromkeys(link.sources)
            needed.append(link)
    groups: dict[Value, tuple[Value, ...]] = {tensor: (tensor,) for tensor in stored}
    for link in (link for link in needed if link.keeps_scale):
        joined = tuple(dict.fromkeys(member for tensor in (link.last, *link.sources) for member in groups[tensor]))
        groups |= dict.fromkeys(joined, joined)
    return Regions(
        layers,
        groups,
        results=(results & stored.keys()) | {link.last for link in needed},
        readers={layer.product for layer in layers} | {link.first for link in needed},
    )


def _reachable_links(
    graph: Graph, layers: Sequence[Layer], at_hand: set[Value], reaches: Mapping[Value, float], reach: Reach
) -> list[_Link]:
    """The steps whose operands can all be had in 8 bits, in the graph's order."""
    readers, links, made = Readers(graph), [], {layer.result for layer in layers}
    spared = {layer.product for layer in layers} | quantized_part(graph)
    for node in graph.nodes:
        if node.dtype != FLOAT32 or node in spared:
            continue
        link = (_full_link_from(node, readers) if reach == Reach.FULL else None) or _link_from(node, readers)
        if link is None or link.last in made or _would_crush(link, reaches):
            continue
        if all(source in at_hand or (reach == Reach.FULL and _is_plain_constant(source)) for source in link.sources):
            links.append(link)
            made.add(link.last)
            at_hand.add(link.last)
    return links


def _is_plain_constant(value: Value) -> bool:
    data = data_of(value)
    return data is not None and bool((np.abs(data) < _LARGEST_CONSTANT).all())


def _would_crush(link: _Link, reaches: Mapping[Value, float]) -> bool:
    """Whether one scale would leave a small tensor only a few levels, as when scores are joined to pixels."""
    known = [reaches[tensor] for tensor in (link.last, *link.sources) if reaches.get(tensor, 0) > 0]
    return link.keeps_scale and bool(known) and max(known) > _MOST_SHARED_RATIO * min(known)


def _link_from(node: Value, readers: Readers) -> _Link | None:
    match node.op:
        case Reshape() | Transpose() | Slice() | BroadcastTo() | Take() | Pool("maximum"):
            return _Link(node, node, node.inputs[:1], keeps_scale=True)
        case Pad() if scalar_of(node.inputs[1]) == 0:
            return _Link(node, node, node.inputs[:1], keeps_scale=True)
        case Concat():
            return _Link(node, node, node.inputs, keeps_scale=True)
        case AveragePool():
            return _Link(node, readers.after_clamps(node), node.inputs, keeps_scale=False)
        case Reduce("add") if (mean := readers.only(node)) is not None and is_call(mean, "divide"):
            is_mean = mean.inputs[0] is node and mean.inputs[1].type.size == 1
            return _Link(node, readers.after_clamps(mean), node.inputs, keeps_scale=False) if is_mean else None
    if is_call(node, "add"):
        return _Link(node, readers.after_clamps(node), node.inputs, keeps_scale=False)
    if (tensor := clamped_by(node)) is not None:
        return _Link(node, readers.after_clamps(node), (tensor,), keeps_scale=False)
    return None


def _full_link_from(node: Value, readers: Readers) -> _Link | None:
    """The steps that are worth 8 bits only where no float may remain, as TFLite's kernels take them."""
    match node.op:
        case AveragePool() | Resize() | Reduce("maximum" | "minimum"):
            return _Link(node, node, node.inputs, keeps_scale=True)
        case Activation() | Softmax() | Elementwise("sigmoid" | "tanh" | "exp"):
            return _Link(node, node, node.inputs, keeps_scale=False)
        case MatMul() if all(data_of(source) is None for source in node.inputs):
            return _Link(node, node, node.inputs, keeps_scale=False)
        case Elementwise("subtract" | "multiply"):
            return _Link(node, readers.after_clamps(node), node.inputs, keeps_scale=False)
        case Reduce("add"):
            return _link_from(node, readers) or _Link(node, node, node.inputs, keeps_scale=False)
    return None
