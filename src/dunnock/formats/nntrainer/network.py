"""Builds the graph of a description. It allocates no weight: the caller says what stands for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from dunnock.formats.nntrainer.description import Description
from dunnock.formats.nntrainer.layers import Layer, layer_type
from dunnock.formats.nntrainer.properties import Port
from dunnock.formats.nntrainer.weights import Weight
from dunnock.formats.nntrainer.wiring import Node, terminals, wire
from dunnock.ir import dims
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import Problem, error, quoted, raise_any
from dunnock.ir.graph import ancestry
from dunnock.ir.limits import check_fits
from dunnock.ir.problems import gathering
from dunnock.ir.types import FLOAT32, TensorType
from dunnock.ir.values import Value
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.sources import Input

T = TypeVar("T")


@dataclass(frozen=True)
class Head:
    """A node that takes a label, of its prediction's shape. `scores` is its input."""

    node: Node
    scores: Value
    prediction: Value


@dataclass
class Network:
    """`inputs`, `heads` and `weights` are in the order of the data and weight files. `sizes` gives the batch."""

    nodes: list[Node]
    sizes: Sizes
    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    heads: dict[str, Head] = field(default_factory=dict)
    weights: dict[Weight, Value] = field(default_factory=dict)
    results: dict[str, list[Value]] = field(default_factory=dict)
    """Of each node."""
    layer_weights: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    mixes_samples: bool = False
    """Whether, even in inference, a sample's result depends on the rest of its batch."""


def as_input(weight: Weight) -> Value:
    return Input(f"weight {weight.name}", TensorType(FLOAT32, weight.used_shape))()


class _Builder:
    def __init__(self, description: Description, batch: str, value_of: Callable[[Weight], Value]) -> None:
        self._settings, self._batch, self._value_of = description.settings, dims.symbol(batch), value_of
        self.network = Network(wire(description), Sizes({batch: self._settings["batch_size"]}))
        self._layers = {layer.name: layer for layer in description.layers}
        self._weights: dict[str, Weight] = {}
        self._credited: set[Value] = set()
        self._read: dict[str, set[int]] = defaultdict(set)
        for port in (port for node in self.network.nodes for port in node.inputs):
            self._read[port.layer].add(port.output)

    def add(self, node: Node) -> None:
        type, properties = layer_type(node.layer.type), node.layer.properties
        inputs = self._inputs_of(node)
        if not type.least_inputs <= len(inputs) <= type.most_inputs:
            wanted = f"{'at least ' if type.least_inputs < type.most_inputs else ''}{type.least_inputs}"
            wanted = f"at most {type.most_inputs}" if len(inputs) > type.most_inputs > type.least_inputs else wanted
            raise error(f"it takes {wanted} input(s), but has {len(inputs)}", "correct its input_layers")
        layer = Layer(node.name, properties, inputs, self._batch, self._read[node.name], lambda w: self._use(node, w))
        results = self._distributed(type.build, layer) if properties["distribute"] else type.build(layer)
        results = [results] if isinstance(results, Value) else results
        if max(layer.read, default=0) >= len(results):
            raise error(f"its output {max(layer.read)} is read, but it has {len(results)}", "count outputs from 0")
        for result in results:
            check_fits("its output", self.network.sizes(result.type.nbytes))
        for value in ancestry(results, stop=self._credited):
            value.origins = value.origins or (self._layers[node.owner].origin,)
            self._credited.add(value)
        self.network.results[node.name] = results
        self.network.mixes_samples |= node.layer.type == "input" and properties["normalization"]
        if type.has_label:
            self.network.heads[node.owner] = Head(node, inputs[0], results[0])

    def _inputs_of(self, node: Node) -> list[Value]:
        shapes = node.layer.properties["input_shape"] or ()
        if not node.inputs:
            shapes = () if node.layer.type == "weight" else shapes
            names = [str(Port(node.name, number)) for number in range(len(shapes))]
            inputs = [Input(name, TensorType(FLOAT32, (self._batch, *shape)))() for name, shape in zip(names, shapes)]
            for value in inputs:
                check_fits("its input", self.network.sizes(value.type.nbytes))
            self.network.inputs.update(zip(names, inputs))
            return inputs
        inputs = [self.network.results[port.layer][port.output] for port in node.inputs]
        if shapes and list(shapes) != (actual := [value.shape[1:] for value in inputs]):
            spelled = ", ".join(":".join(map(str, shape)) for shape in actual)
            raise error(f"its input_shape differs from what it reads, which is {spelled}", "correct or remove the key")
        return inputs

    def _distributed(self, build: Callable[[Layer], Value | list[Value]], layer: Layer) -> Value:
        if len(layer.inputs) != 1 or layer.inputs[0].shape[1] != 1:
            raise error("distribute needs one input, with one channel", "reshape the input to 1:time:features")
        batch, _, steps, width = layer.inputs[0].shape
        rows = reshape(layer.inputs[0], (batch * steps, 1, 1, width))
        result = build(replace(layer, inputs=[rows], batch=batch * steps))
        first = result if isinstance(result, Value) else result[0]
        return reshape(first, (batch, 1, steps, dims.product(first.shape[1:])))

    def _use(self, node: Node, weight: Weight) -> Value:
        owners = [node.name]
        while (source := self._layers[owners[-1]].properties["shared_from"]) not in (None, owners[-1]):
            if source in owners:
                raise error(f"the layers {quoted(owners)} all share from each other", "let one own the weights")
            owners.append(source)
        if (owner := self._layers[owners[-1]]).type != node.layer.type:
            raise error(f"it shares from {owner.name!r}, which is a {owner.type}", "share between layers of one type")
        weight = replace(
            weight,
            name=f"{owner.name}:{weight.name}",
            is_trained=weight.is_trained and node.layer.properties["trainable"],
            clip_norm=self._settings["clip_grad_by_norm"] or node.layer.properties["clip_grad_by_norm"],
        )
        values = self.network.weights
        first = self._weights.setdefault(weight.name, weight)
        if first is weight:
            check_fits("the weights", sum(each.nbytes for each in self._weights.values()))
            values[first] = self._value_of(first)
        elif (first.shape, first.is_trained) != (weight.shape, weight.is_trained):
            cause = f"the layers that share {weight.name!r} differ in its shape, or in whether it trains"
            raise error(cause, "give them the same sizes, and the same trainable")
        elif first.is_trained:
            # NNTrainer saves a shared weight with the layer that its gradient first comes from, which is the last.
            values[first] = values.pop(first)
        self.network.layer_weights[node.name].append(weight.name)
        return values[first]


def _in_order(
    key: str, listed: tuple[Port, ...] | None, found: Mapping[str, T], aliases: dict[str, str]
) -> dict[str, T]:
    if listed is None:
        return dict(found)
    names = [aliases.get(str(port), str(port)) for port in listed]
    if sorted(names) != sorted(found):
        raise error(f"the model's {key} are {quoted(names)}", f"list each of {quoted(found)} once")
    return {name: found[name] for name in names}


def build_network(description: Description, batch: str, value_of: Callable[[Weight], Value] = as_input) -> Network:
    """`batch` names the first dimension. `value_of` gives a weight in its `used_shape`."""
    builder, settings = _Builder(description, batch, value_of), description.settings
    network = builder.network
    problems: list[Problem] = []
    for node in network.nodes:
        if all(port.layer in network.results for port in node.inputs):
            with gathering(problems, node.layer.origin):
                builder.add(node)
    raise_any(problems)
    if not network.inputs:
        raise error("the model has no input", "give a layer an input_shape")
    for end in terminals(network.nodes):
        for number, result in enumerate(network.results[end.name]):
            network.outputs[str(Port(end.owner, number))] = result
    network.inputs = _in_order("input_layers", settings["input_layers"], network.inputs, {})
    owners = {head.node.name: owner for owner, head in network.heads.items()}
    if network.heads:
        network.heads = _in_order("label_layers", settings["label_layers"], network.heads, owners)
    network.outputs = {name: head.prediction for name, head in network.heads.items()} | network.outputs
    return network
