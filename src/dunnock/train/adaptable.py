"""Finds the dense and convolution layers that can take an adapter, whether their weights are floats or quantised."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dunnock.formats.adapters import DOWN, UP
from dunnock.ir import dims
from dunnock.ir.dims import Shape
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.types import kind_of
from dunnock.ir.values import Cast, Constant, Value, is_call
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.composites.integer_gemm import IntegerGemm
from dunnock.ops.composites.quantization import Saturate
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Reshape, Transpose
from dunnock.train.straight_through import unrounded
from dunnock.train.uses import descendants, is_product, readers_of
from dunnock.train.variables import Variable, chains_of, variable_of


@dataclass(frozen=True)
class Layer:
    """`result` is `product` of `source`, in real numbers. Moves may stand `before` and `after` the product."""

    product: Conv | MatMul
    source: Value
    result: Value
    before: Sequence[Value] = ()
    after: Sequence[Value] = ()


@dataclass(frozen=True)
class Adaptable:
    """A weight of [*window, inputs, outputs] as its layers see it. Adapters can be merged into one with a `base`."""

    shape: Shape
    layers: Sequence[Layer]
    base: Variable | None = None


def _is_plain(product: object, weight: Value) -> bool:
    return (isinstance(product, MatMul) and weight.rank == 2) or (isinstance(product, Conv) and product.groups == 1)


def _float_weights(graph: Graph, readers: Mapping[Value, list[Value]]) -> dict[str, Adaptable]:
    found = {}
    for name, chain in chains_of(graph).items():
        weight, own = chain[-1], readers[chain[-1]]
        if own and all(_is_plain(node.op, weight) and node.inputs[0] is not weight for node in own):
            layers = [Layer(node.op, node.inputs[0], node) for node in own if isinstance(node.op, Conv | MatMul)]
            found[name] = Adaptable(weight.shape, layers, variable_of(name, chain, weight))
    return {name: each for name, each in found.items() if not name.endswith((DOWN, UP))}


def _dynamic_layer(op: IntegerGemm, node: Value, readers: Mapping[Value, list[Value]]) -> Layer | None:
    """From the input before it is scaled and rounded, to the sums once they are scaled back."""
    source, before = node.inputs[0], list[Value]()
    while isinstance(source.op, Reshape | Transpose):
        before.insert(0, source)
        source = source.inputs[0]
    if not isinstance(source.op, Saturate) or not is_call(scaled := unrounded(source), "divide"):
        return None
    result, after = node, list[Value]()
    while len(readers[result]) == 1 and isinstance(readers[result][0].op, Reshape | Transpose | Cast):
        after.append(result := readers[result][0])
    if len(readers[result]) != 1 or not is_call(result := readers[result][0], "multiply"):
        return None
    if scaled.inputs[1] not in ancestry(result.inputs, stop=[node]):
        return None
    return Layer(op.product, scaled.inputs[0], result, before, [x for x in after if not isinstance(x.op, Cast)])


def _quantized_layer(node: Value, readers: Mapping[Value, list[Value]]) -> tuple[Layer | None, Shape]:
    x, weight = node.inputs[:2]
    match op := node.op:
        case BlockMatMul():
            return Layer(MatMul(), x, node), (x.shape[-1], node.shape[-1])
        case IntegerGemm() if _is_plain(op.product, weight):
            return _dynamic_layer(op, node, readers), weight.shape
        case Conv() | MatMul() if _is_plain(op, weight) and kind_of(node.dtype) == "f":
            return Layer(op, x, node), weight.shape
    return None, ()


def adaptable_weights(graph: Graph) -> dict[str, Adaptable]:
    """Weights that train whole are inputs by now, and so are not among them."""
    readers, computed = readers_of(graph), descendants(graph.nodes, graph.inputs.values())
    quantized: dict[tuple[str, Shape], list[Layer]] = defaultdict(list)
    for node in graph.nodes:
        if not is_product(node) or node.inputs[1] in computed or node not in computed:
            continue
        stored = [each.op for each in ancestry(node.inputs[1:2]) if isinstance(each.op, Constant)]
        largest = max(stored, key=lambda op: op.data.size, default=None)
        layer, shape = _quantized_layer(node, readers)
        if largest is not None and kind_of(largest.data.dtype) in "iu" and layer is not None and dims.is_static(shape):
            quantized[largest.name or f"{node.origin.name if node.origin else ''}.weight", shape].append(layer)
    packed = {name: Adaptable(shape, layers) for (name, shape), layers in quantized.items()}
    return _float_weights(graph, readers) | packed
