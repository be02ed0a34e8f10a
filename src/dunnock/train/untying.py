"""Gives each layer its own copy of the weights that an exporter stored once, only because they were equal."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from dunnock.ir.graph import ancestry, copied
from dunnock.ir.module import Module
from dunnock.ir.values import Constant, Value
from dunnock.ops.composites.normalization import BatchNorm
from dunnock.train.names import recovered_name
from dunnock.train.parameters import find_parameters, is_uniform
from dunnock.train.uses import Use, Uses

_BATCH_NORM_ROLES = ("", "weight", "bias", "running_mean", "running_var")


class _Owner(NamedTuple):
    """The path of a layer, and in a batch norm, what it takes the weight for."""

    layer: str
    role: str


class _Reading(NamedTuple):
    use: Use
    place: int


def untied(module: Module) -> tuple[Module, dict[str, str]]:
    """Also gives the name of each copy's source.

    Weights count as merged, and not as tied, where they still hold their one initial value, as a new model's gains,
    biases and statistics do, or where the file has further names for them.
    """
    uses = Uses(module.graph)
    aliases = _aliases(module)
    suspects = [name for name in uses.weights if name in aliases or _is_as_initialised(module, name)]
    shared = {name: owners for name in suspects if len(owners := _owners(uses.by_weight[name])) > 1}
    parameters = set(find_parameters(module.graph)) if shared else set()
    weights = dict(module.weights)
    sources: dict[str, str] = {}
    swaps: dict[tuple[Value, int], dict[Value, Value]] = defaultdict(dict)
    for name, owners in shared.items():
        if name not in parameters and not any(owner.role.startswith("running") for owner in owners):
            continue
        keeper = next((owner for owner in owners if _is_named_for(name, owner)), next(iter(owners)))
        del owners[keeper]
        for owner, readings in owners.items():
            own_name = _name_for(owner, readings[0].use, uses, [name, *aliases.get(name, [])], weights)
            weights[own_name] = weights[name]
            sources[own_name] = name
            own = Constant(weights[name], own_name)()
            for use, place in readings:
                swaps[use.node, place][uses.weights[name]] = own
    if not sources:
        return module, {}

    def read_own(node: Value, copy: Value) -> Value:
        inputs = list(copy.inputs)
        for place, source in enumerate(node.inputs):
            if (node, place) in swaps:
                inputs[place] = copied(ancestry([source]), swaps[node, place])[source]
        return copy.with_inputs(tuple(inputs))

    return replace(module, graph=module.graph.mapped(read_own), weights=weights), sources


def _is_as_initialised(module: Module, name: str) -> bool:
    data = module.weights.get(name)
    return data is not None and data.ndim > 0 and data.size > 0 and is_uniform(data)


def _aliases(module: Module) -> dict[str, list[str]]:
    """PyTorch's tracing exporter keeps a merged weight's name, on an Identity of the one that it stores."""
    aliases = defaultdict(list)
    for name, value in module.tensors.items():
        is_of_a_node = name.startswith("/")  # Such as a cast that changes nothing.
        if isinstance(value.op, Constant) and value.op.name and name != value.op.name and not is_of_a_node:
            aliases[value.op.name].append(name)
    return aliases


def _owners(uses: Sequence[Use]) -> dict[_Owner, list[_Reading]]:
    layers = [use.node.origin.module if use.node.origin else "" for use in uses]
    owners = defaultdict(list)
    for layer, use in zip(layers, uses):
        first_call = re.sub(r"_\d+$", "", layer)  # A trace calls the second call of `fc` `fc_1`.
        for place, source in enumerate(use.node.inputs):
            if source is use.operand:
                role = _BATCH_NORM_ROLES[place] if isinstance(use.node.op, BatchNorm) else ""
                owners[_Owner(first_call if first_call in layers else layer, role)].append(_Reading(use, place))
    return owners


def _is_named_for(name: str, owner: _Owner) -> bool:
    return name.startswith(f"{owner.layer}.") and name.endswith(owner.role)


def _name_for(owner: _Owner, use: Use, uses: Uses, known: Sequence[str], taken: Container[str]) -> str:
    """The file's own name for the copy, if it has one."""
    stem = f"{owner.layer or known[0]}.{owner.role}" if owner.role else recovered_name(use, uses, {}) or known[0]
    stated = (name for name in known if _is_named_for(name, owner))
    numbered = (f"{stem}_{number}" for number in itertools.count(1))
    return next(name for name in itertools.chain(stated, [stem], numbered) if name not in taken)
