"""From a model and the user's choices to what a step minimises."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from dunnock.ir import dims
from dunnock.ir.errors import DunnockError, error, quoted
from dunnock.ir.graph import Graph, with_sizes
from dunnock.ir.module import Module
from dunnock.ir.runs import RUN_NUMBER
from dunnock.ir.types import FLOAT32, TensorType, is_half
from dunnock.ir.values import Value, cast, constant
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.passes.vmap import vmap
from dunnock.runtime.binding import ShapesByName
from dunnock.runtime.module_inputs import signature_of
from dunnock.train.labels import BuiltIn
from dunnock.train.lora import Lora, LowRank, attach_lora
from dunnock.train.losses import Loss
from dunnock.train.modes import BATCH, Draw
from dunnock.train.names import Names, layer_names
from dunnock.train.own_losses import LabelTypes, LossFunction, OwnLoss
from dunnock.train.parameters import find_parameters
from dunnock.train.step import Objective, clip_by_norm
from dunnock.train.uses import real
from dunnock.train.variables import lift_variables, matching_weights


def chosen_output(module: Module, name: str | None) -> str:
    if name is None and len(module.outputs) == 1:
        return next(iter(module.outputs))
    if name is None or name not in module.outputs:
        cause = "the model has several outputs" if name is None else f"the model has no output {name!r}"
        raise error(cause, f"say which to train on, with output= one of {quoted(module.outputs)}")
    return name


def from_first_state(module: Module, outputs: Mapping[str, Value]) -> Graph:
    """Every sample starts from the initial state. Random operators go on drawing."""
    starts = {name: Draw()() if name == RUN_NUMBER else constant(first) for name, first in module.states.items()}
    graph = Graph(module.graph.inputs, outputs)
    started = graph.mapped(replacements={graph.inputs[name]: start for name, start in starts.items()})
    return Graph(module.inputs, started.outputs)


def with_known_lengths(graph: Graph, module: Module, shapes: ShapesByName | None) -> Graph:
    """A recurrent layer is unrolled, so its length must be a number."""
    if not any(isinstance(node.op, Recurrence) for node in graph.nodes):
        return graph
    firsts = {dims.symbol_name(value.shape[0]) for value in module.inputs.values() if value.rank}
    known = module.default_sizes | signature_of(module).check_shapes(_as_one_sample(shapes, module))
    return with_sizes(graph, {name: size for name, size in known.items() if name not in firsts})


def batched(graph: Graph, module: Module) -> Graph:
    """The graph with `BATCH` as the first axis of its data and of its output."""
    return _batched(graph, list(module.inputs), module.states.keys())


def _batched(graph: Graph, names: list[str], states: Collection[str]) -> Graph:
    has_states = bool({*states} - {RUN_NUMBER})
    firsts, batch = [graph.inputs[name].shape[:1] for name in names], dims.symbol(BATCH)
    symbols = [symbol for first in firsts if first and (symbol := dims.symbol_name(first[0])) is not None]
    if len(symbols) == len(names) and not has_states:
        renamed = with_sizes(graph, dict.fromkeys(symbols, batch))
        if all(value.shape[:1] == (batch,) for value in renamed.outputs.values()):
            return renamed
    graph = with_sizes(graph, dict.fromkeys(symbols, 1)) if symbols else graph
    if wrong := [name for name in names if graph.inputs[name].shape[:1] != (1,)]:
        raise error(
            f"the first axis of the input {quoted(wrong)} is neither dynamic nor 1, so it is no batch that can change",
            "export the model with a batch of 1, or a dynamic one, as the first axis of every input",
        )
    return vmap(graph, names, batch)


def _as_one_sample(shapes: ShapesByName | None, module: Module) -> ShapesByName | None:
    if not isinstance(shapes, Mapping):
        return shapes
    return {name: (1, *shape[1:]) for name, shape in shapes.items() if name in module.inputs}


@dataclass(frozen=True)
class Task:
    """What a trainer was asked for, in the model's terms. `output` is None for a loss of the user's own."""

    objective: Objective
    loss: BuiltIn | OwnLoss
    adapters: list[Lora]
    names: Names
    output: str | None
    parameters: list[str]
    """All that the loss depends on and the file does not freeze, whether they train or not."""
    model: Callable[[], Graph]
    """Makes the graph of the outputs that it trains on, over the objective's variables."""


def _batched_types(graph: Graph, module: Module) -> dict[str, TensorType | DunnockError]:
    """A detector's suppression cannot be batched, but its loss may read only what comes before."""
    types: dict[str, TensorType | DunnockError] = {}
    for name, value in graph.outputs.items():
        try:
            types[name] = batched(graph.with_outputs({name: value}), module).outputs[name].type
        except DunnockError as failure:
            types[name] = failure
    return types


def _in_float32(value: Value) -> Value:
    return cast(value, FLOAT32) if is_half(value.dtype) else value


def _read_outputs(
    module: Module, loss: str | LossFunction, labels: LabelTypes | None, output: str | None, shapes: ShapesByName | None
) -> tuple[Graph, OwnLoss | None]:
    """The graph of the outputs that the loss reads."""
    if not callable(loss):
        if labels is not None:
            raise error(f"labels= declares those of a loss function, but the loss is {loss!r}", "leave it out")
        graph = from_first_state(module, {"scores": real(module.outputs[chosen_output(module, output)])})
        return with_known_lengths(graph, module, shapes), None
    if output is not None:
        raise error("a loss function is given every output, so output= cannot go with it", "leave it out")
    graph = from_first_state(module, {name: _in_float32(real(value)) for name, value in module.outputs.items()})
    graph = with_known_lengths(graph, module, shapes)
    own = OwnLoss.traced(loss, _batched_types(graph, module), {} if labels is None else labels)
    return graph.with_outputs({name: graph.outputs[name] for name in own.outputs}), own


def task_of(
    module: Module,
    kept: Collection[str],
    *,
    loss: str | LossFunction,
    labels: LabelTypes | None,
    trainable: Sequence[str] | None,
    low_rank: LowRank | None,
    output: str | None,
    clip_norm: float | None,
    shapes: ShapesByName | None,
) -> Task:
    """`kept` are constants that a checkpoint will give other values."""
    graph, own = _read_outputs(module, loss, labels, output, shapes)
    names = Names(module.weights, layer_names(graph))
    parameters = find_parameters(graph)
    patterns = [] if low_rank and trainable is None else trainable
    unfrozen = [name for name in parameters if name not in module.frozen_weights]
    chosen = unfrozen if patterns is None else matching_weights(graph, names, parameters, patterns)
    graph, variables = lift_variables(graph, chosen, kept)
    adapters: list[Lora] = []
    if low_rank is not None:
        graph, adapters = attach_lora(graph, names, parameters, low_rank)
        variables += [part for adapter in adapters for part in (adapter.down, adapter.up)]
    if not chosen and not adapters:
        raise error(
            "there are no float weights to train",
            "give the model a new head or adapters, train the float model, or name a constant in full in trainable=",
        )
    ends = graph.outputs if own else {chosen_output(module, output): graph.outputs["scores"]}
    model = partial(_batched, graph.with_outputs(ends), list(module.inputs), list(module.states))
    graph, criterion = (batched(graph, module), own) if own else _scored(graph, module, str(loss))
    objective = criterion.objective(graph, list(module.inputs), variables)
    if clip_norm is not None:
        objective = replace(objective, adjust=partial(clip_by_norm, limit=clip_norm))
    return Task(objective, criterion, adapters, names, None if own else chosen_output(module, output), unfrozen, model)


def _scored(graph: Graph, module: Module, name: str) -> tuple[Graph, BuiltIn]:
    loss = Loss.of(name, batched(graph, module).outputs["scores"])
    graph = batched(graph.with_outputs({"scores": cast(loss.scores(graph.outputs["scores"]), FLOAT32)}), module)
    return graph, BuiltIn(loss, graph.outputs["scores"].shape)
