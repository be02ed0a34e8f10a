"""Gives a model a new last layer, for the user's own classes."""

from __future__ import annotations

import math
from dataclasses import replace as replaced

import numpy as np

from dunnock.api.model import Model, module_of
from dunnock.ir import dims
from dunnock.ir.errors import Origin, error, quoted
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.module import Module
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Constant, Value, apply, cast, is_call
from dunnock.ops.composites.attention import Attention
from dunnock.ops.composites.dropout import Dropout
from dunnock.ops.composites.quantization import Saturate
from dunnock.ops.functions.resampling import resize
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import move_axis, reshape, transpose
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.reduction import Reduce, mean, reduce
from dunnock.ops.primitives.sources import Input
from dunnock.train.checks import check_count, check_number, check_seed
from dunnock.train.losses import class_axis
from dunnock.train.objective import chosen_output
from dunnock.train.straight_through import unrounded
from dunnock.train.uses import is_float, is_product, real

WEIGHT, BIAS = "head.weight", "head.bias"
_CHANNELS = 1, 2, 3, 4


def with_head(
    model: Model,
    *,
    classes: int,
    replace: bool = True,
    output: str | None = None,
    mask: str | None = None,
    dropout: float = 0.0,
    seed: int = 0,
    per_pixel: bool = False,
) -> Model:
    """A model whose one output, "logits", comes from a new dense layer with the weights head.weight and head.bias.

    It takes the place of the model's last layer, or with `replace=False` follows the output. It reads the mean over
    all pixels or tokens; `mask` names an input that is 0 for those to leave out. `output` chooses among several.
    With `per_pixel` it scores each pixel or token instead. A picture's scores get its size and layout.
    """
    module = module_of(model, "a new head")
    classes = check_count("classes", classes)
    rate = check_number("dropout", dropout, below=1)
    end = module.outputs[chosen_output(module, output)]
    if per_pixel and mask is not None:
        raise error(
            "a head for each pixel or token takes no mean, so it needs no mask", "label those to leave out -100"
        )
    features = _real_features(_input_of(_last_layer(end)) if replace else _channels_last(end))
    features = _unpooled(features) if per_pixel else _pooled(features, module, mask)
    if not isinstance(width := features.shape[-1], int):
        raise error(f"the head would read {width} features, which is no fixed number", "choose another output=")
    kept = {node.op.name for node in ancestry([features]) if isinstance(node.op, Constant)}
    weights = {name: array for name, array in module.weights.items() if name in kept}
    if taken := weights.keys() & {WEIGHT, BIAS}:
        raise error(f"the model already has a weight {quoted(sorted(taken))}", "replace that head with replace=True")
    bound = 1 / math.sqrt(max(width, 1))
    weights[WEIGHT] = np.random.default_rng(check_seed(seed)).uniform(-bound, bound, (classes, width)).astype(FLOAT32)
    weights[BIAS] = np.zeros(classes, FLOAT32)
    weight, bias = (Constant(weights[name], name)() for name in (WEIGHT, BIAS))
    logits = MatMul()(Dropout(rate, "head")(features) if rate else features, transpose(weight, (1, 0))) + bias
    if per_pixel and logits.rank == 4:
        logits = _over_picture(logits, module)
    for node in ancestry([logits], stop=set(module.graph.nodes)):
        node.origins = (Origin("head", "Gemm"),)
    outputs = {"logits": logits} | {name: module.graph.outputs[name] for name in module.states}
    graph = Graph(module.graph.inputs, outputs)
    module = module.without_output_descriptions()
    return Model(replaced(module, graph=graph, weights=weights, unset_weights=module.unset_weights & kept))


def _reads_inputs(nodes: list[Value]) -> bool:
    return any(isinstance(node.op, Input) for node in nodes)


def _last_layer(end: Value) -> Value:
    """The last product with weights, which all that reaches `end` must pass through."""
    products = [node for node in ancestry([end]) if is_product(node) or isinstance(node.op, Attention)]
    last = max(products, key=lambda node: node.depth, default=None)
    if last is None or _reads_inputs(ancestry(last.inputs[1:2])) or _reads_inputs(ancestry([end], stop=_before(last))):
        raise error(
            "the model does not end in one dense or convolution layer that a head could replace",
            "put the head after its output, with replace=False or --head after",
        )
    return last


def _channels_last(end: Value) -> Value:
    return move_axis(real(end), class_axis(end), -1) if end.rank > 2 else real(end)


def _before(layer: Value) -> list[Value]:
    """The layer, and the scale that it finds for its input, if it does."""
    return [layer, *ancestry(layer.inputs[:1], stop=[_input_of(layer)])]


def _input_of(layer: Value) -> Value:
    """Before any rounding by a scale that is found at run time."""
    x = layer.inputs[0]
    is_dynamic = isinstance(x.op, Saturate) and is_call(unrounded(x), "divide")
    return unrounded(x).inputs[0] if is_dynamic else x


def _real_features(x: Value) -> Value:
    if x.rank < 2 or not is_float(x):
        raise error(f"the head would read {x.type}, which is no batch of real features", "choose another output=")
    return cast(x, FLOAT32)


def _unpooled(x: Value) -> Value:
    """A classifier's features before it takes their mean, with the channels last."""
    node = x
    while dims.product(node.shape[1:]) == x.shape[-1] and not is_product(node) and node.inputs:
        pool, node = node, max(node.inputs, key=lambda source: source.depth)
    if node is not x and node.rank > 2 and isinstance(pool.op, AveragePool | Pool | Reduce):
        spread = pool.op.axes if isinstance(pool.op, Reduce) else range(1, node.rank - 1)
        x = move_axis(_real_features(node), max(set(range(node.rank)) - {*spread}), -1)
    if dims.product(x.shape[1:-1]) == 1:
        remedy = "end the model at a tensor that has them, with model.with_outputs, and use replace=False"
        raise error(f"the head would read {x.type}, which has no pixels or tokens", remedy)
    return x


def _over_picture(logits: Value, module: Module) -> Value:
    """Bilinear, as torchvision's and DeepLab's segmenters are."""
    pictures = [value for value in module.inputs.values() if value.rank == 4]
    if len(pictures) != 1:
        return logits
    (picture,) = pictures
    is_planar = picture.shape[1] in _CHANNELS and picture.shape[3] not in _CHANNELS
    size = picture.shape[2:] if is_planar else picture.shape[1:3]
    resized = resize(logits, size, is_linear=True, aligns_corners=False, offset=0.5)
    return move_axis(resized, -1, 1) if is_planar else resized


def _pooled(x: Value, module: Module, mask: str | None) -> Value:
    """As [batch, features]."""
    axes, shape = range(1, x.rank - 1), (x.shape[0], x.shape[-1])
    if mask is None:
        return reshape(x if dims.product(x.shape[1:-1]) == 1 else mean(x, axes), shape)
    if mask not in module.inputs or module.inputs[mask].rank != x.rank - 1:
        raise error(
            f"mask={mask!r} is no input of the shape {list(x.shape[:-1])}", f"choose among {quoted(module.inputs)}"
        )
    share = reshape(cast(module.inputs[mask], FLOAT32), (*x.shape[:-1], 1))
    return reshape(reduce("add", x * share, axes) / apply("maximum", reduce("add", share, axes), 1e-9), shape)
