"""An INI file and its weights, as a model to run."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from dunnock.formats.nntrainer.network import build_network
from dunnock.formats.nntrainer.reader import read_description
from dunnock.formats.nntrainer.weight_file import read_weights
from dunnock.formats.nntrainer.weights import Weight, initial_values
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.values import Constant, Value
from dunnock.ops.primitives.movement import reshape, transpose

_BATCH = "batch"


def read(path: Path, weight_file: Path | None) -> Module:
    description = read_description(path)
    weights = list(build_network(description, _BATCH).weights)
    if weight_file is not None:
        used, _ = read_weights(weight_file, weights, with_moments=False)
    else:
        used = initial_values(weights)
    stored = {weight.name: weight.as_stored(used[weight.name]) for weight in weights}

    def as_constant(weight: Weight) -> Value:
        return reshape(transpose(Constant(stored[weight.name], weight.name)(), weight.order), weight.used_shape)

    network = build_network(description, _BATCH, as_constant)
    return Module(
        Graph(network.inputs, network.outputs),
        stored,
        dict(Counter(layer.type for layer in description.layers)),
        default_sizes=dict(network.sizes.symbols),
        shows_default_sizes=True,
        unset_weights=frozenset(stored if weight_file is None else ()),
        frozen_weights=frozenset(weight.name for weight in weights if not weight.is_trained),
    )
