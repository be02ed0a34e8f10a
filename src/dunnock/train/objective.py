"""From a model and the user's choices to what a step minimises."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from dunnock.formats.batching import widen_to_batch
from dunnock.formats.imported import Imported
from dunnock.ir import dims
from dunnock.ir.errors import error, quoted
from dunnock.ir.graph import Graph, Value, with_sizes
from dunnock.ir.types import FLOAT32, TensorType
from dunnock.ops.elementwise import cast
from dunnock.ops.recurrence import Recurrence
from dunnock.ops.sources import Input, constant
from dunnock.runtime.binding import ShapesByName, signature_of
from dunnock.train.adapters import Adapter, LowRank, attach_adapters
from dunnock.train.autodiff import Shortcut
from dunnock.train.budget import BATCH
from dunnock.train.losses import Loss
from dunnock.train.step import Objective, clip_by_norm
from dunnock.train.variables import lift_variables, substituted

LABELS = "(labels)"


def chosen_output(imported: Imported, name: str | None) -> str:
    if name is None and len(imported.outputs) == 1:
        return next(iter(imported.outputs))
    if name is None or name not in imported.outputs:
        cause = "the model has several outputs" if name is None else f"the model has no output {name!r}"
        raise error(cause, f"say which to train on, with output= one of {quoted(imported.outputs)}")
    return name


def _batched(graph: Graph, names: list[str], has_states: bool) -> Graph:
    """The graph with `BATCH` as the first axis of its data and of its output."""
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
    return widen_to_batch(graph, names, batch)


def _as_one_sample(shapes: ShapesByName | None) -> ShapesByName | None:
    return {name: (1, *shape[1:]) for name, shape in shapes.items()} if isinstance(shapes, Mapping) else shapes


def objective_of(
    imported: Imported,
    loss_name: str,
    trainable: Sequence[str] | None,
    low_rank: LowRank | None,
    output: str | None,
    clip_norm: float | None,
    shapes: ShapesByName | None,
) -> tuple[Objective, Loss, list[Adapter]]:
    """Its graph gives the "scores" that the loss reads, and the labels."""
    graph, names = imported.graph, list(imported.inputs)
    graph = Graph(graph.inputs, {"scores": graph.outputs[chosen_output(imported, output)]})
    # Every sample starts from the initial state.
    graph = Graph(
        imported.inputs, substituted(graph, {graph.inputs[n]: constant(a) for n, a in imported.states.items()})
    )
    graph, variables = lift_variables(graph, imported.weights, [] if low_rank and trainable is None else trainable)
    adapters: list[Adapter] = []
    if low_rank is not None:
        graph, adapters = attach_adapters(graph, imported.weights, low_rank)
        variables += [part for adapter in adapters for part in (adapter.down, adapter.up)]
    if not variables:
        raise error("there are no float weights to train", "give the model a new head, or train the float model")
    if any(isinstance(node.op, Recurrence) for node in graph.nodes):  # It is unrolled, so its length must be known.
        firsts = {dims.symbol_name(value.shape[0]) for value in imported.inputs.values() if value.rank}
        known = imported.default_sizes | signature_of(imported).check_shapes(_as_one_sample(shapes))
        graph = with_sizes(graph, {name: size for name, size in known.items() if name not in firsts})
    single = graph.outputs["scores"]
    loss = Loss.of(loss_name, _batched(graph, names, bool(imported.states)).outputs["scores"])
    graph = _batched(graph.with_outputs({"scores": loss.scores(single)}), names, bool(imported.states))
    scores = cast(graph.outputs["scores"], FLOAT32)
    label = Input(LABELS, TensorType(FLOAT32, scores.shape))()
    data = {name: graph.inputs[name] for name in names} | {LABELS: label}

    def value_of(outputs: Mapping[str, Value]) -> tuple[Value, Mapping[Value, Shortcut]]:
        return loss(outputs["scores"], outputs[LABELS])

    objective = Objective(
        Graph(data | graph.inputs, {"scores": scores, LABELS: label}),
        tuple(data),
        tuple(variables),
        value_of,
        (lambda gradients: gradients) if clip_norm is None else partial(clip_by_norm, limit=clip_norm),
    )
    return objective, loss, adapters
