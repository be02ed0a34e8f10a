"""From a network to what a step minimises."""

from __future__ import annotations

from collections.abc import Mapping

from dunnock.formats.nntrainer.network import Network
from dunnock.formats.nntrainer.weights import Weight
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Value, apply, constant
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.primitives.movement import broadcast_to
from dunnock.ops.primitives.reduction import reduce_all
from dunnock.ops.primitives.sources import Input
from dunnock.train.autodiff import CustomVjp
from dunnock.train.losses import Loss
from dunnock.train.step import Gradients, Objective, clip_by_norm
from dunnock.train.variables import Variable

PREDICTION = "(prediction)"
"""The output that accuracy is measured on."""


def label_name(head: str) -> str:
    return f"(label) {head}"


def _cost(type: str, scores: Value, label: Value) -> tuple[Value, Mapping[Value, CustomVjp]]:
    if type in ("mse", "cross_sigmoid"):
        return Loss("mse" if type == "mse" else "binary_cross_entropy", -1)(scores, label)
    if type == "cross_softmax":
        probabilities, batch = Softmax(3)(scores), scores.shape[0]
        cost = -reduce_all("add", label * apply("log", probabilities + 1e-20)) / batch
        return cost, {cost: CustomVjp((scores,), lambda g, _: (probabilities - label) * (g / batch))}
    # The others report no loss, unless their input is not finite.
    cost = reduce_all("add", scores * 0)
    sources = (scores,) if type == "constant_derivative" else ()
    return cost, {cost: CustomVjp(sources, lambda g, _: broadcast_to(g, scores.shape))}


def _adjusted(gradients: Gradients, weights: Mapping[str, Weight], decays_apart: bool) -> Gradients:
    limits = {variable: limit for variable in gradients if (limit := weights[variable.name].clip_norm) is not None}
    asking, adjusted = {variable: gradients[variable] for variable in limits}, dict(gradients)
    for limit in dict.fromkeys(limits.values()):
        adjusted |= {v: clipped for v, clipped in clip_by_norm(asking, limit).items() if limits[v] == limit}
    for variable in gradients:
        weight = weights[variable.name]
        if pull := weight.regularizer + (0 if decays_apart and variable not in limits else weight.decay):
            adjusted[variable] = adjusted[variable] + variable.input * pull
    return adjusted


def objective_of(network: Network, *, decays_apart: bool) -> Objective:
    """Its outputs are each head's input, and `PREDICTION`. Under AdamW, which `decays_apart`, layers do not decay."""
    labels = {name: Input(label_name(name), head.prediction.type)() for name, head in network.heads.items()}
    data = network.inputs | {label_name(name): label for name, label in labels.items()}
    changing = {weight: value for weight, value in network.weights.items() if isinstance(value.op, Input)}
    variables = tuple(Variable(weight.name, (), value, weight.is_statistic) for weight, value in changing.items())

    def loss(outputs: Mapping[str, Value]) -> tuple[Value, Mapping[Value, CustomVjp]]:
        total, custom_vjps = constant(0, FLOAT32), dict[Value, CustomVjp]()
        for name, head in network.heads.items():
            cost, own = _cost(head.node.layer.type, outputs[name], labels[name])
            total, custom_vjps = total + cost, {**custom_vjps, **own}
        for weight, value in network.weights.items():
            if weight.regularizer:
                # What is reported is the norm, though the gradient, which `_adjusted` adds, is that of its square.
                penalty = apply("sqrt", reduce_all("add", value * value)) * (0.5 * weight.regularizer)
                total, custom_vjps[penalty] = total + penalty, CustomVjp((), lambda g, _: g)
        return total, custom_vjps

    outputs = {name: head.scores for name, head in network.heads.items()}
    outputs[PREDICTION] = next(iter(network.heads.values())).prediction
    graph = Graph(data | {f"weight {variable.name}": variable.input for variable in variables}, outputs)
    by_name = {weight.name: weight for weight in changing}
    return Objective(graph, tuple(data), variables, loss, lambda found: _adjusted(found, by_name, decays_apart))
