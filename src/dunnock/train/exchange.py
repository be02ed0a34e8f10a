"""Puts weights that were trained elsewhere into a model."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from dunnock.api.model import Model, module_of
from dunnock.ir.errors import Problem, error, raise_any
from dunnock.ir.types import Array
from dunnock.train import variables


def with_weights(model: Model, weights: Mapping[str, Array]) -> Model:
    """A model with copies of these arrays as its float weights of those names. Each keeps its shape and type."""
    if not isinstance(model, Model) or not isinstance(weights, Mapping):
        raise error(
            "with_weights takes a Model and a dict of arrays", "write it as with_weights(model, {'fc.bias': b})"
        )
    module, problems = module_of(model, "changing weights"), []
    used = variables.chains_of(module.graph)
    for name, array in weights.items():
        if name not in used:
            problems.append(Problem(cause=f"the outputs depend on no float weight {name!r}", remedy="leave it out"))
        elif (old := module.weights[name]).shape != np.shape(array) or old.dtype != np.asarray(array).dtype:
            cause = f"the weight {name!r} is {old.dtype}{list(old.shape)}"
            problems.append(Problem(cause=cause, remedy="give an array of that type and shape"))
    raise_any(problems)
    return Model(variables.with_weights(module, {name: np.array(array, order="C") for name, array in weights.items()}))
