"""From a model and the user's choices to what a step minimises."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from dunnock.ir import dims
from dunnock.ir.errors import error, quoted
from dunnock.ir.graph import Graph, with_sizes
from dunnock.ir.module import Module
from dunnock.ir.runs import RUN_NUMBER
from dunnock.ir.types import FLOAT32, TensorType
from dunnock.ir.values import Value, cast, constant
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.ops.primitives.sources import Input
from dunnock.passes.vmap import vmap
from dunnock.runtime.binding import ShapesByName
from dunnock.runtime.module_inputs import signature_of
from dunnock.train.autodiff import CustomVjp
from dunnock.train.lora import Lora, LowRank, attach_lora
from dunnock.train.losses import Loss
from dunnock.train.modes import BATCH, Draw
from dunnock.train.names import Names, layer_names
from dunnock.train.parameters import find_parameters
from dunnock.train.step import Objective, clip_by_norm
from dunnock.train.variables import lift_variables, matching_weights

LABELS = "(labels)"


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
    known = module.default_sizes | signature_of(module).check_shapes(_as_one_sample(shapes))
    return with_sizes(graph, {name: size for name, size in known.items() if name not in firsts})


def batched(graph: Graph, module: Module) -> Graph:
    """The graph with `BATCH` as the first axis of its data and of its output."""
    names = list(module.inputs)
    has_states = bool(module.states.keys() - {RUN_NUMBER})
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


def _as_one_sample(shapes: ShapesByName | None) -> ShapesByName | None:
    return {name: (1, *shape[1:]) for name, shape in shapes.items()} if isinstance(shapes, Mapping) else shapes


@dataclass(frozen=True)
class Task:
    """What a trainer was asked for, in the model's terms. The objective's graph gives "scores" and the labels."""

    objective: Objective
    loss: Loss
    adapters: list[Lora]
    names: Names
    output: str
    parameters: list[str]
    """All that the output depends on and the file does not freeze, whether they train or not."""


def task_of(
    module: Module,
    kept: Collection[str],
    *,
    loss_name: str,
    trainable: Sequence[str] | None,
    low_rank: LowRank | None,
    output: str | None,
    clip_norm: float | None,
    shapes: ShapesByName | None,
) -> Task:
    """`kept` are constants that a checkpoint will give other values."""
    output = chosen_output(module, output)
    graph = from_first_state(module, {"scores": module.outputs[output]})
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
            "give the model a new head, train the float model, or name a constant in full in trainable=",
        )
    graph = with_known_lengths(graph, module, shapes)
    loss = Loss.of(loss_name, batched(graph, module).outputs["scores"])
    graph = batched(graph.with_outputs({"scores": loss.scores(graph.outputs["scores"])}), module)
    scores = cast(graph.outputs["scores"], FLOAT32)
    label = Input(LABELS, TensorType(FLOAT32, scores.shape))()
    data = {name: graph.inputs[name] for name in module.inputs} | {LABELS: label}

    def value_of(outputs: Mapping[str, Value]) -> tuple[Value, Mapping[Value, CustomVjp]]:
        return loss(outputs["scores"], outputs[LABELS])

    objective = Objective(
        Graph(data | graph.inputs, {"scores": scores, LABELS: label}),
        tuple(data),
        tuple(variables),
        value_of,
        (lambda gradients: gradients) if clip_norm is None else partial(clip_by_norm, limit=clip_norm),
    )
    return Task(objective, loss, adapters, names, output, unfrozen)
