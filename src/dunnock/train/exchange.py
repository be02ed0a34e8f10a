"""Puts weights and adapters that were trained elsewhere into a model."""

from __future__ import annotations

import os
from collections.abc import Mapping

import numpy as np

from dunnock.api.model import Model, module_of
from dunnock.formats.adapters import adapters_path, read_adapters
from dunnock.ir.errors import Problem, error, raise_any
from dunnock.ir.types import Array
from dunnock.ir.values import Constant
from dunnock.ops.control import all_nodes
from dunnock.train import variables
from dunnock.train.lora import with_pairs
from dunnock.train.untying import untied
from dunnock.train.uses import is_float


def with_weights(model: Model, weights: Mapping[str, Array]) -> Model:
    """A model with copies of these arrays as its float weights of those names. Each keeps its shape and type."""
    if not isinstance(model, Model) or not isinstance(weights, Mapping):
        raise error(
            "with_weights takes a Model and a dict of arrays", "write it as with_weights(model, {'fc.bias': b})"
        )
    module, problems = module_of(model, "changing weights"), []
    used = {node.op.name for node in all_nodes(module.graph) if isinstance(node.op, Constant) and is_float(node)}
    for name, array in weights.items():
        if name not in used:
            problems.append(Problem(cause=f"the outputs depend on no float weight {name!r}", remedy="leave it out"))
        elif (old := module.weights[name]).shape != np.shape(array) or old.dtype != np.asarray(array).dtype:
            cause = f"the weight {name!r} is {old.dtype}{list(old.shape)}"
            problems.append(Problem(cause=cause, remedy="give an array of that type and shape"))
    raise_any(problems)
    return Model(variables.with_weights(module, {name: np.array(array, order="C") for name, array in weights.items()}))


def with_adapters(model: Model, path: str | os.PathLike[str]) -> Model:
    """The model with what `Trainer.save_adapters` wrote: the adapters, and any weights that trained beside them."""
    if not isinstance(model, Model):
        raise error(
            "with_adapters takes a Model and a path", "write it as with_adapters(model, 'adapters.safetensors')"
        )
    adapters = read_adapters(adapters_path(path))
    module, _ = untied(module_of(model, "adding adapters"))
    old = module.weights
    whole = {name: array.astype(old[name].dtype) if name in old else array for name, array in adapters.weights.items()}
    return Model(with_pairs(module_of(with_weights(Model(module), whole)), adapters.pairs, adapters.scale))
