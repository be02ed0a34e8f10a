"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from onnx import GraphProto, helper

from dunnock.formats.onnx.converters.registry import STANDARD_DOMAINS, convert, converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.graph import ancestry, copied
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.values import Value, apply, cast
from dunnock.ops.functions.gathering import checked, from_start
from dunnock.ops.functions.numerics import widened
from dunnock.ops.functions.rearranging import pick, split
from dunnock.ops.functions.rnn_cells import Activation, Cell, GruCell, LstmCell, RnnCell, recur, zero_state
from dunnock.ops.functions.rnn_tracing import joined, traced
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import narrow, reshape, transpose, unsqueeze
from dunnock.ops.primitives.sources import Input
from dunnock.passes.staging import Item

_Activation: TypeAlias = Callable[[Value], Value]
ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    **dict.fromkeys(("Affine", "ScaledTanh", "HardSigmoid"), ("alpha", "beta")),
}
_STEP_MOVES = frozenset(["Expand", "Gather", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"])
"""Their inputs after the first say where values go."""
_STEP_OPERATORS = _STEP_MOVES.union(
    ACTIVATIONS,
    [
        "Abs",
        "Add",
        "And",
        "Cast",
        "Clip",
        "Concat",
        "Constant",
        "Div",
        "Equal",
        "Erf",
        "Exp",
        "Floor",
        "Gemm",
        "Greater",
        "GreaterOrEqual",
        "Identity",
        "IsInf",
        "IsNaN",
    ],
    [
        "LayerNormalization",
        "Less",
        "LessOrEqual",
        "Log",
        "MatMul",
        "Max",
        "Min",
        "Mul",
        "Neg",
        "Not",
        "Or",
        "PRelu",
        "Round",
        "Shape",
        "Sqrt",
        "Sub",
        "Where",
    ],
)


def _activations(node: Node, defaults: Sequence[str]) -> Iterator[Activation]:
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
        yield Activation(activation(node, name, settings), name, settings.get("alpha"), settings.get("beta"))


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


_KINDS = {"RNN": (1, ("Tanh",)), "GRU": (3, ("Sigmoid", "Tanh")), "LSTM": (4, ("Sigmoid", "Tanh", "Tanh"))}
"""How many gates each has, and its usual activations."""


def _of_direction(node: Node, index: int, direction: int, *shape: Dim) -> Value:
    return reshape(pick(widened(node.input(index, min_rank=2)), 0, direction), shape)


def _cell(node: Node, direction: int, activations: Sequence[Activation], biases: list[Value]) -> Cell:
    """Takes the recurrent bias out of `biases` if the cell must add it itself."""
    units = node.input(2).shape[-1]
    recurrent = transpose(_of_direction(node, 2, direction, _KINDS[node.operator][0] * units, units), (1, 0))
    limit = node.number("clip") if node.has("clip") else None
    if node.operator == "RNN":
        return RnnCell(recurrent=recurrent, activations=activations, clip=limit)
    if node.operator == "GRU":
        resets_after = node.flag("linear_before_reset")
        bias = biases.pop() if resets_after and biases else None
        return GruCell(
            recurrent=recurrent, activations=activations, clip=limit, resets_after=resets_after, recurrent_bias=bias
        )
    peepholes = [] if node.optional(7) is None else split(_of_direction(node, 7, direction, 3 * units), 0, [units] * 3)
    return LstmCell(
        recurrent=recurrent,
        activations=activations,
        gates="iofc",
        clip=limit,
        forgets_input=node.flag("input_forget"),
        peepholes=dict(zip("iof", peepholes)),
    )


def _run_direction(
    node: Node,
    x: Value,
    direction: int,
    is_reverse: bool,
    activations: Sequence[Activation],
    firsts: Sequence[Value | None],
) -> list[Value]:
    """The output at every step, and then each of the last states."""
    (steps, samples, features), units = x.shape, node.input(2).shape[-1]
    width = _KINDS[node.operator][0] * units
    biases = [] if node.optional(3) is None else split(_of_direction(node, 3, direction, 2 * width), 0, [width] * 2)
    cell = _cell(node, direction, activations, biases)
    driven = matmul(x, transpose(_of_direction(node, 1, direction, width, features), (1, 0)))
    if biases:
        driven = driven + sum(biases[1:], biases[0])
    if (lengths := node.optional(4)) is not None:
        lengths = checked(from_start(reshape(lengths, (samples, 1)), steps + 1), steps + 1)
    starts = [
        zero_state(x, units) if first is None else reshape(pick(first, 0, direction), (samples, units))
        for first in firsts
    ]
    outputs, lasts = recur(cell, driven, starts, backward=is_reverse, lengths=lengths)
    return [outputs, *lasts]


@converts(*_KINDS)
def _recurrent(node: Node) -> list[Value]:
    """RNN, GRU and LSTM. Each direction runs by itself with time first, and the results are stacked."""
    is_batch_first, given = node.flag("layout"), node.floating()
    reverses = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    directions, defaults = reverses[node.choice("direction", reverses)], _KINDS[node.operator][1]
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
    stacks = [joined([unsqueeze(part, [0]) for part in parts], 0) for parts in zip(*runs)]
    outputs = transpose(stacks[0], (2, 1, 0, 3) if is_batch_first else (1, 0, 2, 3))
    finals = [transpose(final, (1, 0, 2)) if is_batch_first else final for final in stacks[1:]]
    return [cast(result, given.dtype) for result in (outputs, *finals)]


def _has_fixed_layout(body: GraphProto) -> bool:
    """Whether a body multiplies, and can be converted whatever numbers its inputs hold."""
    varying = {declared.name for declared in body.input}
    for inner in body.node:
        is_plain = inner.op_type in _STEP_OPERATORS and inner.domain in STANDARD_DOMAINS
        if not is_plain or (inner.op_type in _STEP_MOVES and not varying.isdisjoint(inner.input[1:])):
            return False
        if inner.op_type != "Shape" and not varying.isdisjoint(inner.input):
            varying.update(inner.output)
    return any(inner.op_type in ("MatMul", "Gemm") for inner in body.node)


def scan_as_recurrence(node: Node) -> list[Item] | None:
    """The results of a Scan whose body is a recurrent cell, as those that we save are. None for any other."""
    *carried, rows = node.all_inputs()
    has_settings = any(attribute.name.startswith("scan_") for attribute in node.proto.attribute)
    if node.positive("num_scan_inputs") != 1 or has_settings or rows.rank != 3:
        return None
    if not _has_fixed_layout(node.graph("body")):
        return None
    row = Input("(row)", rows.type.with_shape(rows.shape[1:]))()
    formal = [Input(f"(carried {number})", value.type)() for number, value in enumerate(carried)]
    given = [result for result in node.call("body", [*formal, row], turn=-1) if isinstance(result, Value)]
    if len(given) < max(len(carried), len(node.graph("body").output)):
        return None
    fixed = {old: value for old, new, value in zip(formal, given, carried) if new is old}
    copies = copied(ancestry(given, stop=[row, *formal]), fixed)
    changing = [number for number, old in enumerate(formal) if old not in fixed]
    results, scanned = [given[number] for number in changing], given[len(carried) :]
    if not set(scanned) <= set(results):
        return None
    states, firsts = [formal[number] for number in changing], [carried[number] for number in changing]
    history = traced(row, states, [copies.get(result, result) for result in results], rows, firsts)
    if history is None or dims.at_least(rows.shape[0], 1) != 1:
        return None
    stacks = {new: narrow(narrow(history, 2, n, 1), 3, 0, new.shape[1]) for n, new in enumerate(results)}
    lasts = [
        fixed[old] if old in fixed else reshape(narrow(stacks[new], 0, rows.shape[0] - 1, 1), old.shape)
        for old, new in zip(formal, given)
    ]
    return [*lasts, *(pick(stacks[new], 2, 0) for new in scanned)]
