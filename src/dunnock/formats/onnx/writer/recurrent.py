"""Recurrent layers: as LSTM, GRU and RNN where those have the cell, and otherwise as Scan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dunnock.formats.onnx.writer.standard import Absent, LaterOutput, Standard, Subgraph
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.types import FLOAT32, INT32, TensorType
from dunnock.ir.values import Op, Value, cast, constant, is_call
from dunnock.ops.functions.rearranging import split
from dunnock.ops.functions.rnn_steps import as_history, first_states, operands_of, part_of, step_of
from dunnock.ops.functions.rnn_tracing import is_zero, joined
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import (
    Concat,
    Reshape,
    Slice,
    Transpose,
    broadcast_to,
    flip,
    narrow,
    reshape,
    resized,
    transpose,
    unsqueeze,
)
from dunnock.ops.primitives.recurrence import Form, Recurrence
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.primitives.sources import Input

_ORDERS = {"RNN": "h", "GRU": "zrh", "LSTM": "iofc"}
"""Of ONNX's gates."""


def _is_flip(node: Value) -> bool:
    return isinstance(node.op, Slice) and node.op == flip(node.inputs[0], 0).op


def _is_last_step(node: Value) -> bool:
    return isinstance(node.op, Slice) and node.op == Slice(0, node.inputs[0].shape[0] - 1, 1, 1)


def _flat(x: Value) -> Value:
    while isinstance(x.op, Reshape):
        x = x.inputs[0]
    return reshape(x, (x.type.size,))


@dataclass(frozen=True)
class _Affine:
    """x @ weights + bias"""

    x: Value
    weights: Value
    bias: Value | None = None


def _as_affine(node: Value, rank: int, width: Dim) -> _Affine | None:
    """The product that made `node`, whose first `rank` axes count rows of `width`. Their moves are made on its x."""
    if rank < 1 or dims.product(node.shape[rank:]) != width:
        return None
    match node.op:
        case MatMul() if rank == node.rank - 1 and node.inputs[1].rank == 2:
            return _Affine(*node.inputs)
        case Reshape():
            source = node.inputs[0]
            found = _as_affine(source, source.rank - 1, width) or _as_affine(source, source.rank - 2, width)
            return found and replace(found, x=reshape(found.x, (*node.shape[:rank], found.x.shape[-1])))
        case Transpose(order) if order[rank:] == tuple(range(rank, node.rank)):
            found = _as_affine(node.inputs[0], rank, width)
            return found and replace(found, x=transpose(found.x, (*order[:rank], rank)))
        case Slice(axis) if axis < rank:
            found = _as_affine(node.inputs[0], rank, width)
            return found and replace(found, x=node.op(found.x))
    for product, bias in (node.inputs, node.inputs[::-1]) if is_call(node, "add") else ():
        if product.shape == node.shape and bias.shape[-1:] == (width,) and bias.type.size == width:
            found = _as_affine(product, rank, width)
            if found is not None and found.bias is None:
                return replace(found, bias=reshape(bias, (width,)))
    return None


def _in_order(x: Value, given: str, wanted: str) -> Value:
    """Rearranges the gates along the first axis. A missing input gate is 1 - sigmoid(f), which is sigmoid(-f)."""
    if given == wanted:
        return x
    blocks = split(x, 0, [x.shape[0] // len(given)] * len(given))
    parts = {gate: part_of(block) or block for gate, block in zip(given, blocks)}
    return Concat(0)(*(parts[gate] if gate in parts else -parts["f"] for gate in wanted))


def _matrix(weights: Value, form: Form) -> Value:
    """[input, gates] as ONNX holds it."""
    parts = weights.inputs if weights.op == Concat(1) else [weights]
    turned = joined([transpose(part, (1, 0)) for part in parts], 0)
    return unsqueeze(_in_order(turned, form.gates, _ORDERS[form.kind]), [0])


def _biases(form: Form, bias: Value | None, parameters: Value) -> Value:
    """The input's, and then the recurrent ones."""
    if form.kind == "GRU" and parameters.shape[0]:
        late = _flat(parameters)
        parts = [bias or broadcast_to(constant(0, FLOAT32), late.shape), late]
    elif bias is None:
        return Absent()()
    elif not form.resets_after and is_call(bias, "add") and all(part.shape == bias.shape for part in bias.inputs):
        parts = list(bias.inputs)
    else:
        parts = [bias]
    parts = [_in_order(part, form.gates, _ORDERS[form.kind]) for part in parts]
    return unsqueeze(resized(joined(parts, 0), 0, 2 * parts[0].shape[0]), [0])


def _attributes(form: Form, units: Dim, is_reverse: bool) -> tuple[tuple[str, Any], ...]:
    names, alphas, betas = zip(*form.activations)
    attributes = {
        "hidden_size": units,
        "direction": "reverse" if is_reverse else None,
        "activations": names,
        "activation_alpha": tuple(float(alpha) for alpha in alphas if alpha is not None) or None,
        "activation_beta": tuple(float(beta) for beta in betas if beta is not None) or None,
        "clip": form.clip,
        "linear_before_reset": 1 if form.resets_after else None,
        "input_forget": 1 if form.forgets_input else None,
    }
    return tuple((name, setting) for name, setting in attributes.items() if setting is not None)


def _named_node(op: Recurrence, gates: Value, weights: Value, initial: Value, parameters: Value) -> Value | None:
    """An LSTM, a GRU or an RNN. Those multiply their input themselves, so the gates must come from one product."""
    if (form := op.form) is None or gates.dtype != FLOAT32:
        return None
    steps, samples, _, units = gates.shape
    rows = gates.inputs[0] if isinstance(gates.op, Reshape) and gates.inputs[0].shape[:2] == (steps, samples) else gates
    if is_reverse := _is_flip(rows):
        rows = rows.inputs[0]
    lengths = Absent()()
    if form.is_masked:
        if rows.op != Concat(2) or len(rows.inputs) != 2 or rows.rank != 3:
            return None
        rows, mask = rows.inputs
        lengths = reshape(reduce("add", cast(narrow(mask, 2, 0, 1), INT32), [0]), (samples,))
    if (affine := _as_affine(rows, 2, weights.shape[1])) is None:
        return None
    firsts = first_states(op, initial)[: form.states]
    inputs = [
        affine.x,
        _matrix(affine.weights, form),
        _matrix(weights, form),
        _biases(form, affine.bias, parameters),
        lengths,
        *(Absent()() if is_zero(first) else unsqueeze(first, [0]) for first in firsts),
    ]
    if form.kind == "LSTM" and parameters.shape[0]:
        inputs.append(unsqueeze(_in_order(_flat(parameters), form.gates.replace("c", ""), "iof"), [0]))
    while isinstance(inputs[-1].op, Absent):
        inputs.pop()
    result = TensorType(FLOAT32, (steps, 1, samples, units))
    return Standard(form.kind, _attributes(form, units, is_reverse), result, 1 + form.states)(*inputs)


def _scan(op: Recurrence, node: Value, read: list[int], lower: Callable[[Graph], Graph]) -> Value:
    """It carries the weights, and the states that are `read` or that a later step needs. Any other comes out as 0."""
    gates, weights, initial, parameters = node.inputs
    steps, samples, count, units = gates.shape
    rows = reshape(gates, (steps, samples, count * units))
    if dims.at_least(steps, 1) != 1:  # ONNX Runtime cannot scan nothing.
        rows = resized(rows, 0, steps + 1)
    matrices, vectors = operands_of(op, weights, parameters)
    fixed = [*matrices, *vectors]
    firsts = first_states(op, initial)
    held = [Input(f"weight_{number}", x.type)() for number, x in enumerate(fixed)]
    states = [Input(f"state_{number}", x.type)() for number, x in enumerate(firsts)]
    row = Input("gates", TensorType(rows.dtype, rows.shape[1:]))()
    results = step_of(op, units, held[: len(matrices)], held[len(matrices) :])(row, states)
    needed = set(ancestry(results))
    kept = [number for number, state in enumerate(states) if number in read or state in needed]
    inputs = [*held, *(states[number] for number in kept), row]
    outputs = [*held, *(results[number] for number in (*kept, *read))]
    body = Graph({f"input_{n}": x for n, x in enumerate(inputs)}, {f"output_{n}": x for n, x in enumerate(outputs)})
    attributes = ("body", Subgraph(lower(body))), ("num_scan_inputs", 1)
    scan = Standard("Scan", attributes, fixed[0].type, len(outputs))(*fixed, *(firsts[n] for n in kept), rows)
    histories = [broadcast_to(constant(0, node.dtype), (steps, samples, units))] * len(states)
    for place, number in enumerate(read, len(outputs) - len(read)):
        stacked = LaterOutput(place, TensorType(node.dtype, (rows.shape[0], *states[number].shape)))(scan)
        histories[number] = narrow(stacked, 0, 0, steps)
    return as_history(histories, units)


class _Writer:
    """The rule that puts in a layer's place what equals it wherever the graph reads it."""

    def __init__(self, graph: Graph, lower: Callable[[Graph], Graph]) -> None:
        self._graph = graph
        self._lower = lower
        self._lasts: dict[Value, Value] = {}
        """The last step of a state, which ONNX's nodes give as an output of its own."""
        self._seen = set(graph.nodes)

    def __call__(self, old: Value, node: Value) -> Value | None:
        written = self._written(old, node) or node
        for fresh in ancestry([written], stop=self._seen):
            fresh.origins = fresh.origins or old.origins
            self._seen.add(fresh)
        return written

    def _written(self, old: Value, node: Value) -> Value | None:
        if isinstance(op := node.op, Recurrence):
            reads = self._reads(old)
            is_enough = op.form is not None and max(reads) < op.form.states and reads.get(1, True)
            named = _named_node(op, *node.inputs) if is_enough else None
            return _scan(op, node, sorted(reads), self._lower) if named is None else self._history(named, node)
        if _is_last_step(node) and node.inputs[0] in self._lasts:
            return self._lasts[node.inputs[0]]
        if _is_flip(node) and _is_flip(node.inputs[0]):
            return node.inputs[0].inputs[0]
        return part_of(node)

    def _readers(self, value: Value) -> list[Value]:
        """An output counts as its own reader."""
        readers = [node for node in self._graph.nodes if value in node.inputs]
        return [*readers, value] if value in self._graph.outputs.values() else readers

    def _reads(self, layer: Value) -> dict[int, bool]:
        """The states that the graph reads, each with whether it reads only their last step."""
        steps, _, count, _ = layer.shape
        assert isinstance(count, int)
        states: dict[Op, int] = {Slice(2, number, 1, 1): number for number in range(count)}
        if not all(reader.op in states for reader in self._readers(layer)):
            return dict.fromkeys(range(count), False)
        reads: dict[int, bool] = {}
        for own in self._readers(layer):
            is_last_only = steps == 1 or all(map(_is_last_step, self._readers(own)))
            reads[states[own.op]] = reads.get(states[own.op], True) and is_last_only
        return reads

    def _history(self, named: Value, layer: Value) -> Value:
        """ONNX's nodes give every step of the output, but only the last of an LSTM's cell."""
        steps, samples, count, units = layer.shape
        assert isinstance(named.op, Standard) and isinstance(count, int)
        outputs = reshape(named, (steps, samples, 1, units))
        states = [flip(outputs, 0) if ("direction", "reverse") in named.op.attributes else outputs]
        for index in range(1, named.op.outputs):
            last = reshape(LaterOutput(index, TensorType(FLOAT32, (1, samples, units)))(named), (1, samples, 1, units))
            if index > 1:
                states.append(broadcast_to(last, outputs.shape))
            self._lasts[states[-1]] = last
        return joined([*states, *[outputs] * (count - len(states))], 2)


def write_recurrences(graph: Graph, lower: Callable[[Graph], Graph]) -> Graph:
    """`lower` turns a whole graph into `Standard` nodes."""
    has_any = any(isinstance(node.op, Recurrence) for node in graph.nodes)
    return graph.mapped(_Writer(graph, lower)) if has_any else graph
