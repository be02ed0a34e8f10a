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
from dunnock.ir.values import Constant, Value, apply, cast
from dunnock.ops.composites.attention import Attention
from dunnock.ops.composites.dropout import Dropout
from dunnock.ops.composites.quantization import Dequantize
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import move_axis, reshape, transpose
from dunnock.ops.primitives.reduction import mean, reduce
from dunnock.ops.primitives.sources import Input
from dunnock.train.checks import check_count, check_number, check_seed
from dunnock.train.losses import class_axis
from dunnock.train.objective import chosen_output
from dunnock.train.uses import is_float

WEIGHT, BIAS = "head.weight", "head.bias"


def with_head(
    model: Model,
    *,
    classes: int,
    replace: bool = True,
    output: str | None = None,
    mask: str | None = None,
    dropout: float = 0.0,
    seed: int = 0,
) -> Model:
    """A model whose one output, "logits", comes from a new dense layer with the weights head.weight and head.bias.

    It takes the place of the model's last layer, or with `replace=False` follows the output. It reads the mean over
    all pixels or tokens; `mask` names an input that is 0 for those to leave out. `output` chooses among several.
    """
    module = module_of(model, "a new head")
    classes = check_count("classes", classes)
    rate = check_number("dropout", dropout, below=1)
    end = module.outputs[chosen_output(module, output)]
    features = _pooled(_last_layer(end).inputs[0] if replace else _channels_last(end), module, mask)
    if not isinstance(width := features.shape[1], int):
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
    products = [node for node in ancestry([end]) if isinstance(node.op, Attention | Conv | MatMul)]
    last = max(products, key=lambda node: node.depth, default=None)
    if last is None or _reads_inputs(ancestry(last.inputs[1:])) or _reads_inputs(ancestry([end], stop=[last])):
        raise error(
            "the model does not end in one dense or convolution layer that a head could replace",
            "put the head after its output, with replace=False or --head after",
        )
    return last


def _channels_last(end: Value) -> Value:
    real = end if end.type.quantization is None else Dequantize(end.type.quantization)(end)
    return move_axis(real, class_axis(end), -1) if end.rank > 2 else real


def _pooled(x: Value, module: Module, mask: str | None) -> Value:
    """As [batch, features]."""
    if x.rank < 2 or not is_float(x):
        raise error(f"the head would read {x.type}, which is no batch of real features", "choose another output=")
    x, axes, shape = cast(x, FLOAT32), range(1, x.rank - 1), (x.shape[0], x.shape[-1])
    if mask is None:
        return reshape(x if dims.product(x.shape[1:-1]) == 1 else mean(x, axes), shape)
    if mask not in module.inputs or module.inputs[mask].rank != x.rank - 1:
        raise error(
            f"mask={mask!r} is no input of the shape {list(x.shape[:-1])}", f"choose among {quoted(module.inputs)}"
        )
    share = reshape(cast(module.inputs[mask], FLOAT32), (*x.shape[:-1], 1))
    return reshape(reduce("add", x * share, axes) / apply("maximum", reduce("add", share, axes), 1e-9), shape)
