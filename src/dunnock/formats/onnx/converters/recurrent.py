"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx import helper

from dunnock.formats.onnx.converters.registry import convert, converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.values import Value, apply, cast, clip, constant, where
from dunnock.ops.functions.gathering import checked, from_start
from dunnock.ops.functions.numerics import widened
from dunnock.ops.functions.rearranging import pick
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import Concat, broadcast_to, flip, narrow, reshape, transpose, unsqueeze
from dunnock.ops.primitives.recurrence import Recurrence, Rule, trace_phase
from dunnock.ops.primitives.sources import Iota

_Activation: TypeAlias = Callable[[Value], Value]
ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    **dict.fromkeys(("Affine", "ScaledTanh", "HardSigmoid"), ("alpha", "beta")),
}


def _activations(node: Node, defaults: Sequence[str]) -> Iterator[_Activation]:
    """Each takes the next alpha and beta, if it has them."""
    lists = {
        key: iter(node.numbers(f"activation_{key}") if node.has(f"activation_{key}") else ())
        for key in ("alpha", "beta")
    }
    spellings = {name.lower(): name for name in ACTIVATIONS}
    for given in node.texts("activations", defaults):
        if (name := spellings.get(given.lower())) is None:
            raise unsupported(f"the activation {given!r}")
        settings = {key: number for key in ACTIVATIONS[name] if (number := next(lists[key], None)) is not None}
        yield activation(node, name, settings)


def activation(node: Node, name: str, settings: dict[str, float]) -> _Activation:
    def activate(x: Value) -> Value:
        if name == "Affine":
            return x * settings.get("alpha", 1) + settings.get("beta", 0)
        if name == "ScaledTanh":
            return apply("tanh", x * settings.get("beta", 1)) * settings.get("alpha", 1)
        (result,) = convert(node.inner(helper.make_node(name, ["x"], ["y"], **settings), [x], 22))  # type: ignore[arg-type]
        assert isinstance(result, Value)
        return result

    return activate


@dataclass(frozen=True)
class _Cell:
    """`phases` hold the state to multiply, the number of products, and the rules. State 0 is the output."""

    phases: list[tuple[int, int, dict[int, Rule]]]
    parameters: Value
    recurrent_bias: Value
    """The part that can be added ahead, with the input's."""


def _clipped(node: Node, activate: _Activation) -> _Activation:
    if not node.has("clip"):
        return activate
    limit = node.number("clip")
    return lambda x: activate(clip(x, -limit, limit))


def _rnn(node: Node, direction: int, activations: Sequence[_Activation], bias: Value) -> _Cell:
    activate = _clipped(node, activations[0])
    return _Cell([(0, 1, {0: lambda x, r, s, p: activate(x[0] + r[0])})], narrow(bias, 0, 0, 0), bias)


def _gru(node: Node, direction: int, activations: Sequence[_Activation], bias: Value) -> _Cell:
    gate, propose = (_clipped(node, activate) for activate in activations)

    def blend(update: Value, old: Value, proposal: Value) -> Value:
        return (1 - update) * propose(proposal) + update * old

    if node.flag("linear_before_reset"):
        early = Concat(0)(narrow(bias, 0, 0, 2), broadcast_to(constant(0, bias.dtype), (1, bias.shape[1])))
        rule: Rule = lambda x, r, s, p: blend(gate(x[0] + r[0]), s[0], x[2] + gate(x[1] + r[1]) * (r[2] + p[0]))  # noqa: E731
        return _Cell([(0, 3, {0: rule})], narrow(bias, 0, 2, 1), early)
    # The reset state must be whole before it is multiplied, so it and the update gate are states of their own.
    first: dict[int, Rule] = {1: lambda x, r, s, p: gate(x[0] + r[0]), 2: lambda x, r, s, p: gate(x[1] + r[1]) * s[0]}
    return _Cell(
        [(0, 2, first), (2, 1, {0: lambda x, r, s, p: blend(s[1], s[0], x[2] + r[0])})], narrow(bias, 0, 0, 0), bias
    )


def _lstm(node: Node, direction: int, activations: Sequence[_Activation], bias: Value) -> _Cell:
    gate, propose = (_clipped(node, activate) for activate in activations[:2])
    is_coupled, given = node.flag("input_forget"), node.optional(7)
    peepholes = narrow(bias, 0, 0, 0) if given is None else _of_direction(node, 7, direction, 3, bias.shape[1])

    def opened(number: int, x: Sequence[Value], r: Sequence[Value], cell: Value, p: Sequence[Value]) -> Value:
        return gate(x[number] + r[number] + p[number] * cell if p else x[number] + r[number])

    def new_cell(x: Sequence[Value], r: Sequence[Value], s: Sequence[Value], p: Sequence[Value]) -> Value:
        admit = opened(0, x, r, s[1], p)
        return (1 - admit if is_coupled else opened(2, x, r, s[1], p)) * s[1] + admit * propose(x[3] + r[3])

    return _Cell(
        [(0, 4, {1: new_cell, 0: lambda x, r, s, p: opened(1, x, r, s[1], p) * activations[2](s[1])})], peepholes, bias
    )


_KINDS = {
    "RNN": (_rnn, 1, ("Tanh",)),
    "GRU": (_gru, 3, ("Sigmoid", "Tanh")),
    "LSTM": (_lstm, 4, ("Sigmoid", "Tanh", "Tanh")),
}


def _of_direction(node: Node, index: int, direction: int, *shape: Dim) -> Value:
    return reshape(pick(widened(node.input(index, min_rank=2)), 0, direction), shape)


def _while_running(rule: Rule, state: int) -> Rule:
    """The last gate is 1 within a sample's own length. Beyond it, the state stays."""
    return lambda x, r, s, p: where(x[-1] > 0, rule(x, r, s, p), s[state])


def _run_direction(
    node: Node,
    x: Value,
    direction: int,
    is_reverse: bool,
    activations: Sequence[_Activation],
    firsts: Sequence[Value | None],
) -> list[Value]:
    """The output at every step, and then each of the last states."""
    make_cell, count, _ = _KINDS[node.operator]
    (steps, samples, features), units = x.shape, node.input(2, min_rank=3).shape[-1]
    zero = constant(0, x.dtype)
    biases = (
        broadcast_to(zero, (2 * count, units))
        if node.optional(3) is None
        else _of_direction(node, 3, direction, 2 * count, units)
    )
    cell = make_cell(node, direction, activations, narrow(biases, 0, count, count))
    weights = transpose(_of_direction(node, 1, direction, count * units, features), (1, 0))
    bias = reshape(narrow(biases, 0, 0, count) + cell.recurrent_bias, (count * units,))
    gates, is_running = reshape(matmul(x, weights) + bias, (steps, samples, count, units)), None
    if (lengths := node.optional(4)) is not None:
        lengths = checked(from_start(reshape(lengths, (samples, 1)), steps + 1), steps + 1)
        is_running = reshape(Iota(steps)(), (steps, 1, 1)) < lengths
        gates = Concat(2)(gates, broadcast_to(cast(unsqueeze(is_running, [2]), x.dtype), (steps, samples, 1, units)))
    states = sum(len(rules) for _, _, rules in cell.phases)
    starts = [broadcast_to(zero, (samples, units)) if first is None else pick(first, 0, direction) for first in firsts]
    starts += [broadcast_to(zero, (samples, units))] * (states - len(starts))
    initial = Concat(1)(*(reshape(start, (samples, 1, units)) for start in starts))
    phases = tuple(
        trace_phase(
            source,
            {state: rule if is_running is None else _while_running(rule, state) for state, rule in rules.items()},
            (count + (is_running is not None), products, states, node.pin(cell.parameters.shape[0])),
            x.dtype,
        )
        for source, products, rules in cell.phases
    )
    recurrent = transpose(_of_direction(node, 2, direction, count * units, units), (1, 0))
    history = Recurrence(phases)(flip(gates, 0) if is_reverse else gates, recurrent, initial, cell.parameters)
    last = reshape(narrow(history, 0, steps - 1, 1), initial.shape)
    outputs = pick(flip(history, 0) if is_reverse else history, 2, 0)
    finals = [pick(last, 1, state) for state in range(len(firsts))]
    if is_running is None:
        return [outputs, *finals]
    return [where(is_running, outputs, 0), *(where(pick(is_running, 0, 0), final, 0) for final in finals)]


@converts(*_KINDS)
def _recurrent(node: Node) -> list[Value]:
    is_batch_first, given = node.flag("layout"), node.floating()
    reverses = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    directions, defaults = reverses[node.choice("direction", reverses)], _KINDS[node.operator][2]
    weights, recurrent = node.input(1), node.input(2)
    if given.rank != 3 or any(w.rank != 3 or w.shape[0] != len(directions) for w in (weights, recurrent)):
        raise invalid(f"{given.type}, {weights.type} and {recurrent.type} do not fit {len(directions)} direction(s)")
    units = node.pin(recurrent.shape[-1])
    if node.integer("hidden_size", units) != units or not dims.is_static(recurrent.shape):
        raise invalid(f"its hidden_size does not fit its recurrent weights, {recurrent.type}, or those are dynamic")
    activations = list(_activations(node, defaults * len(directions)))
    if len(activations) < len(defaults) * len(directions):
        raise invalid(f"it needs {len(defaults)} activations for each direction, but has {len(activations)} in all")

    def time_first(value: Value) -> Value:
        return transpose(widened(value), (1, 0, 2)) if is_batch_first else widened(value)

    stated = [node.optional(index) for index in ((5, 6) if node.operator == "LSTM" else (5,))]
    firsts = [None if first is None else time_first(first) for first in stated]
    runs = [
        _run_direction(
            node, time_first(given), number, flag, activations[number * len(defaults) :][: len(defaults)], firsts
        )
        for number, flag in enumerate(directions)
    ]
    joined = [Concat(0)(*(unsqueeze(part, [0]) for part in parts)) for parts in zip(*runs)]
    outputs = transpose(joined[0], (2, 1, 0, 3) if is_batch_first else (1, 0, 2, 3))
    finals = [transpose(final, (1, 0, 2)) if is_batch_first else final for final in joined[1:]]
    return [cast(result, given.dtype) for result in (outputs, *finals)]
