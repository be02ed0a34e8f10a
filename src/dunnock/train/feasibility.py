"""Whether a model could be trained, before a loss, a batch or an optimiser is chosen."""

from __future__ import annotations

from dunnock.ir.errors import Problem, error, raise_any
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.problems import gathering
from dunnock.ir.types import FLOAT32, INT64, TensorType
from dunnock.ir.values import cast
from dunnock.ops.primitives.reduction import reduce_all
from dunnock.ops.primitives.sources import Input
from dunnock.runtime.binding import ShapesByName
from dunnock.train.objective import batched, from_first_state, with_known_lengths
from dunnock.train.parameters import find_parameters
from dunnock.train.step import forward_in_training, gradients_of
from dunnock.train.uses import is_float, real
from dunnock.train.variables import Variable, lift_variables


def check_trainable(module: Module, shapes: ShapesByName | None) -> None:
    """Raises what a `Trainer` would for the parameters that train by default, with a loss over all float outputs."""
    outputs = {name: cast(real(value), FLOAT32) for name, value in module.outputs.items() if is_float(real(value))}
    graph = from_first_state(module, outputs)
    graph, variables = lift_variables(graph, set(find_parameters(graph)) - module.frozen_weights)
    if not variables:
        raise error(
            "no float output depends on a float parameter", "give the model a new head, or train the float model"
        )
    graph = with_known_lengths(graph, module, shapes)
    problems: list[Problem] = []
    with gathering(problems):
        graph = batched(graph, module)
    with gathering(problems):
        _check_gradients(graph, variables)
    raise_any(problems)


def _check_gradients(graph: Graph, variables: list[Variable]) -> None:
    mode = forward_in_training(graph, Input("draw", TensorType(INT64, ()))())
    first, *others = (reduce_all("add", x) for x in mode.outputs.values())
    gradients_of(sum(others, first), variables, mode.custom_vjps)
