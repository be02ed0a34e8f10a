"""LSTM, plain recurrent and SVDF layers. Their states are variable tensors."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.formats.tflite.converters.activations import cell_activation
from dunnock.formats.tflite.converters.products import real_bias
from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.file import Tensor
from dunnock.formats.tflite.node import Node, meaning_of
from dunnock.ir import dims
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import Quantization, TensorType
from dunnock.ir.values import Value, constant
from dunnock.ops.composites.shape_assertions import expect
from dunnock.ops.functions.rnn_cells import SIGMOID, Activation, Cell, LstmCell, RnnCell, Storage, recur
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Concat, broadcast_to, move_axis, narrow, reshape, transpose, unsqueeze
from dunnock.ops.primitives.reduction import reduce

# Where an LSTM's operands lie, counted from its first weight. Gates come as input, forget, cell, output.
_RECURRENT, _PEEPHOLES, _BIASES, _PROJECTION = 4, (8, 9, None, 10), 11, 15
_GATES = "ifco"
_TANH = 4
_NORMALIZED_BITS = Quantization(scale=2**-10)
"""How an integer LSTM holds a gate between layer norm and its gain."""


def _matrix(node: Node, index: int) -> Value:
    return transpose(node.weights(index, rank=2), (1, 0))


def _storage(tensor: Tensor, limit: float = 0) -> Storage:
    return Storage(limit, TensorType(tensor.dtype, (), meaning_of(tensor)))


def _sequence(node: Node, index: int = 0) -> Value:
    """An input as [time, batch, features], or for one step, [batch, features]."""
    node.ignore("asymmetric_quantize_inputs")  # Here the inputs of dynamic-range layers stay real.
    if "SEQUENCE" not in node.operator:
        return node.floating(index, rank=2)
    x = node.floating(index, rank=3)
    return x if node.option("time_major") else move_axis(x, 0, 1)


def _update(node: Node, index: int, state: Value) -> None:
    node.update(index, reshape(state, node.tensor(index).shape))


def _run(node: Node, cell: Cell, driven: Value, places: Sequence[int], backward: bool) -> Value:
    """The outputs. The states, which are the inputs at `places`, are updated."""
    if driven.shape[-1] != cell.recurrent.shape[1]:
        raise invalid(f"its input weights give {driven.shape[-1]} sums, but the recurrent {cell.recurrent.shape[1]}")
    sizes = cell.recurrent.shape[0], cell.units
    firsts = [reshape(node.floating(place), (driven.shape[-2], size)) for place, size in zip(places, sizes)]
    if driven.rank == 2:
        lasts = cell.step(driven, firsts)
        outputs = lasts[0]
    else:
        outputs, lasts = recur(cell, driven, firsts, backward=backward)
        outputs = outputs if node.option("time_major") else move_axis(outputs, 0, 1)
    for place, last in zip(places, lasts):
        _update(node, place, last)
    return outputs


def _biases(node: Node, first: int, gates: range, norms: int | None) -> tuple[Value, dict[str, tuple[Value, Value]]]:
    """What is added to the gates ahead; and the gain and the bias of those that are normalised, and so get none."""
    ahead, normalized = [], {}
    for gate in gates:
        place = first + _BIASES + gate
        if norms is not None and node.has(norms + gate):
            bias = real_bias(node, place, _NORMALIZED_BITS, node.tensor(norms + gate).quantization)
            normalized[_GATES[gate]] = node.floating(norms + gate), bias
            ahead.append(broadcast_to(constant(0, bias.dtype), bias.shape))
        else:
            ahead.append(real_bias(node, place, node.tensor(0).quantization, node.tensor(first + gate).quantization))
    return Concat(0)(*ahead), normalized


def _lstm(
    node: Node,
    sources: list[tuple[Value, int]],
    first: int,
    state: int,
    norms: int | None = None,
    backward: bool = False,
) -> Value:
    """`sources` are sequences, each with the place of its four weights. The others are places among the inputs too."""
    if node.option("diagonal_recurrent_tensors"):
        raise unsupported("an LSTM with diagonal recurrent weights")
    gates = range(0 if node.has(first) else 1, 4)
    activation, is_integer = Activation.of(cell_activation(node)), meaning_of(node.tensor(0)) is not None
    if is_integer and (len(node.intermediates) != 5 or node.option("fused_activation_function") != _TANH):
        raise unsupported("an integer LSTM other than the one with tanh, 8-bit activations and 16-bit gates")
    projection = _matrix(node, first + _PROJECTION) if node.has(first + _PROJECTION) else None
    projection_bias = None
    if projection is not None and node.has(first + _PROJECTION + 1):
        hidden = node.intermediates[4].quantization if is_integer else None
        projection_bias = real_bias(
            node, first + _PROJECTION + 1, hidden, node.tensor(first + _PROJECTION).quantization
        )
    projection_limit = node.option("proj_clip")
    bias, normalized = _biases(node, first, gates, norms)
    peepholes = {_GATES[gate]: first + at for gate in gates if (at := _PEEPHOLES[gate]) is not None}
    cell = LstmCell(
        recurrent=Concat(1)(*(_matrix(node, first + _RECURRENT + gate) for gate in gates)),
        activations=[SIGMOID, activation, activation],
        gates=_GATES[gates.start :],
        peepholes={gate: node.weights(place) for gate, place in peepholes.items() if node.has(place)},
        norms=normalized,
        projection=projection,
        projection_bias=projection_bias,
        storage={
            0: _storage(node.tensor(state), 0 if projection is None else projection_limit),
            1: _storage(node.tensor(state + 1), node.option("cell_clip")),
        },
    )
    driven, *others = (MatMul()(x, Concat(1)(*(_matrix(node, at + gate) for gate in gates))) for x, at in sources)
    driven = sum(others, driven)
    return _run(node, cell, driven if len(normalized) == len(gates) else driven + bias, (state, state + 1), backward)


def _rnn(node: Node, sources: list[tuple[Value, int]], first: int, backward: bool = False) -> Value:
    cell = RnnCell(recurrent=_matrix(node, first + 1), activations=[Activation.of(cell_activation(node))])
    driven, *others = (MatMul()(x, _matrix(node, at)) for x, at in sources)
    return _run(node, cell, sum(others, driven) + node.floating(first + 2, rank=1), [first + 3], backward)


@converts("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _one_way_lstm(node: Node) -> Value:
    node.choice("kernel_type", ("FULL",))
    return _lstm(node, [(_sequence(node), 1)], first=1, state=18, norms=20)


@converts("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _one_way_rnn(node: Node) -> Value:
    return _rnn(node, [(_sequence(node), 1)], first=1)


def _two_way_sources(
    node: Node, weights: tuple[int, int], auxiliary: int, auxiliary_weights: tuple[int, int], probe: int
) -> list[list[tuple[Value, int]]]:
    """An auxiliary input feeds both directions if it has weights, and is the backward one's input if not."""
    x = _sequence(node)
    if node.has(auxiliary) and node.has(probe):
        extra = _sequence(node, auxiliary)
        fits = dims.product(map(dims.equal, x.shape[:2], extra.shape[:2]))
        extra = expect(extra, fits, "its two inputs differ in their batch or their length")
        return [[(x, own), (extra, other)] for own, other in zip(weights, auxiliary_weights)]
    return [[(x, weights[0])], [(_sequence(node, auxiliary) if node.has(auxiliary) else x, weights[1])]]


def _merged(node: Node, forward: Value, backward: Value) -> list[Value]:
    return [Concat(2)(forward, backward)] if node.option("merge_outputs") else [forward, backward]


@converts("BIDIRECTIONAL_SEQUENCE_LSTM")
def _two_way_lstm(node: Node) -> list[Value]:
    forward, backward = _two_way_sources(node, (1, 18), 39, (40, 44), probe=41)
    return _merged(node, _lstm(node, forward, 1, state=35), _lstm(node, backward, 18, state=37, backward=True))


@converts("BIDIRECTIONAL_SEQUENCE_RNN")
def _two_way_rnn(node: Node) -> list[Value]:
    forward, backward = _two_way_sources(node, (1, 5), 9, (10, 11), probe=10)
    if node.has(9) and not node.has(10) and not node.option("time_major"):
        # LiteRT reads the main input there, unlike its own time-major form, so the file's meaning is in doubt.
        raise unsupported("a batch-major backward input of its own", "convert the layer as time-major")
    return _merged(node, _rnn(node, forward, 1), _rnn(node, backward, 5, backward=True))


@converts("SVDF")
def _svdf(node: Node) -> Value:
    """Each filter remembers its last few responses. The state is [batch, filters, memory], the newest last."""
    node.ignore("asymmetric_quantize_inputs")
    x, over_time, rank = node.floating(rank=2), node.weights(2, rank=2), node.positive("rank")
    batch, (filters, memory) = x.shape[0], over_time.shape
    if filters // rank * rank != filters:
        raise invalid(f"its {filters} filters do not divide by its rank, {rank}")
    newest = _storage(node.tensor(4))(unsqueeze(MatMul()(x, _matrix(node, 1)), [2]))
    state = Concat(2)(narrow(reshape(node.floating(4), (batch, filters, memory)), 2, 1, memory - 1), newest)
    _update(node, 4, state)
    total = reduce("add", reshape(state * over_time, (batch, filters // rank, rank * memory)), [2])
    total = reshape(total, total.shape[:2])
    if node.has(3):
        total = total + real_bias(node, 3, node.tensor(4).quantization, node.tensor(2).quantization)
    activation = cell_activation(node)
    # LiteRT's integer kernel leaves the activation to the range of the result.
    return total if meaning_of(node.tensor(0)) is not None else activation(total)
