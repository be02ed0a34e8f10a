"""Matrix products, and the layers that are made of them."""

from __future__ import annotations

import functools
import itertools

import numpy as np

from dunnock.ir.dims import Sizes
from dunnock.ir.values import Value, apply, constant, where
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.composites.int4 import Int4MatMul
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.functions.rearranging import split
from dunnock.ops.functions.rnn_cells import SIGMOID, Activation, LstmCell, recur
from dunnock.ops.functions.rnn_tracing import traced
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import narrow, reshape, transpose
from dunnock.ops.primitives.reduction import mean, reduce
from dunnock.ops.primitives.sources import Input
from dunnock.plugin.cases.edges import (
    ROW_EDGES,
    VECTOR_EDGES,
    over,
    relu,
)
from dunnock.plugin.cases.harness import Cases, case, fixed, given


def product_cases() -> Cases:
    """GEMMs with sizes on each side of a tile's edges, with weights packed ahead or at run time, and epilogues."""
    for columns in VECTOR_EDGES:
        yield (
            f"packed-{columns}-columns",
            case(
                lambda a, b, c: relu(matmul(a, b) + c),
                given("m", 9),
                fixed(9, columns),
                fixed(columns),
                sizes=over(m=ROW_EDGES),
            ),
        )
    for rows, columns in [(1, 70), (2, 33), (5, 17), (6, 16), (7, 32), (8, 48), (9, 50), (13, 65), (49, 24)]:
        yield f"fixed-{rows}x{columns}", case(matmul, given(rows, 21), fixed(21, columns))
        yield f"fixed-{rows}x{columns}-at-run-time", case(matmul, given(rows, 6), given(6, columns))
    for depth in (0, 1, 3, 4, 5, 8):
        yield f"depth-{depth}", case(matmul, given(15, depth), fixed(depth, 20))
    everything = over(m=[0, 1, 7, 13], k=[0, 1, 4, 7], n=VECTOR_EDGES)
    yield "all-dynamic", case(matmul, given("m", "k"), given("k", "n"), sizes=everything)
    yield (
        "both-transposed",
        case(
            lambda a, b: matmul(transpose(a, (1, 0)), transpose(b, (1, 0))),
            given("k", "m"),
            given("n", "k"),
            sizes=everything,
        ),
    )
    yield "weights-beyond-the-cache", case(matmul, given("m", 700), fixed(700, 250), sizes=over(m=[1, 90, 400]))
    yield "batches-broadcast", case(matmul, given(2, 1, 9, 5), given(3, 5, 18))
    yield "batches-share-weights", case(matmul, given("b", 3, 5), given(1, 5, 18), sizes=over(b=[0, 1, 4]))
    yield "constant-batches", case(matmul, given(3, 9, 5), fixed(3, 5, 18))
    yield "constant-on-the-left", case(matmul, fixed(9, 5), given(2, 5, 18))
    yield "vectors", case(matmul, given(33), given(33))
    yield (
        "a-costly-epilogue",
        case(lambda a, b: apply("erf", matmul(a, b)), given("m", 8), fixed(8, 40), sizes=over(m=[1, 14, 15])),
    )
    yield "an-epilogue-that-changes-type", case(lambda a, b: matmul(a, b) > 0.25, given(15, 1), fixed(1, 40))
    yield (
        "a-residual-that-is-also-the-operand",
        case(lambda x, w: matmul(y := relu(x), w) + y + mean(y, [0]), given(30, 80), fixed(80, 80)),
    )
    yield (
        "shared-weights-scaled-once",
        case(lambda x, w, g: [matmul(x, w) * g, matmul(-x, w)], given(4, 5), fixed(5, 6), fixed(6)),
    )
    yield (
        "attention",
        case(
            _attention,
            *[given("b", "s", 24)] * 3,
            given("b", "s", values=(0, 0, -1e4)),
            sizes=over(b=[1, 2], s=[1, 7, 33, 70]),
        ),
    )


def int4_cases() -> Cases:
    for depth, block, columns in [(64, 32, 70), (21, 16, 17), (2, 2, 1)]:
        blocks = -(-depth // block)
        for zeros in (fixed(1, 1, dtype=np.uint8, values=[8]), fixed(blocks, columns, values=range(16))):
            weights = fixed(blocks * block // 2, columns, dtype=np.uint8), fixed(blocks, columns), zeros
            name = f"4-bit-{depth}x{columns}-with-{zeros.shape}-zero-points"
            yield name, case(Int4MatMul(block), given(2, "m", depth), *weights, sizes=over(m=[0, 1, 9]))


def block_cases() -> Cases:
    """Each block of the rows has 127 as its largest level, so that quantising it loses nothing."""
    formats = [(4, 256, 32), (4, 256, 16), (4, 256, 128), (8, 256, 32), (8, 64, 16)]
    for (bits, levels, block), may_quantize in itertools.product(formats, (False, True)):
        for kind, depth, columns in (("zero", 4 * block, 70), ("zeros", block + 5, 17), ("offsets", 2 * block, 33)):
            blocks = -(-depth // block)
            scales = fixed(columns, blocks, values=[0, 0.25, -0.5, 2] if kind != "zeros" else None)
            shifts = {
                "zero": fixed(1, 1, dtype=np.uint8, values=[7]),
                "zeros": fixed(columns, blocks, dtype=np.uint8, values=range(16)),
                "offsets": fixed(columns, blocks, values=[-1.5, 0, 3]),
            }[kind]
            packed = fixed(columns, blocks * block * bits // 8, dtype=np.uint8, values=range(levels))
            op = BlockMatMul(block, bits, adds_shifts=kind == "offsets", may_quantize=may_quantize)
            operands = given("m", depth, values=range(-127, 128)), packed, scales, shifts
            name = f"{bits}-bit-blocks-of-{block}-with-{kind}{'-by-bytes' * may_quantize}"
            yield name, case(functools.partial(_with_full_range, op), *operands, sizes=over(m=[0, 1, 2, 3, 8, 13]))
    for level, byte in itertools.product((0, 255), (127, -127)):
        packed, zero = fixed(9, 32, dtype=np.uint8, values=[level]), fixed(1, 1, values=[0])
        for bits in (4, 8):
            op = BlockMatMul(32, bits, may_quantize=True)
            depth, scales = 256 // bits, fixed(9, 8 // bits, values=[1])
            name = f"{bits}-bit-blocks-of-{level}-by-{byte}-by-bytes-do-not-saturate"
            yield name, case(op, given(3, depth, values=[byte]), packed, scales, zero)


def _with_full_range(op: BlockMatMul, a: Value, *weights: Value) -> Value:
    is_first = constant(np.arange(Sizes({})(a.shape[-1])) % op.block == 0)
    return op(where(is_first, 127, a) / 64, *weights)


def _two_phases(row: Value, states: list[Value], weights: Value, gain: Value) -> list[Value]:
    units = gain.shape[0]
    x, early = split(row, 1, [units] * 2), split(matmul(states[0], narrow(weights, 1, 0, 2 * units)), 1, [units] * 2)
    inner = apply("sigmoid", x[0] + early[0] / 4) * states[0] + early[1] * gain / 9 + states[1] / 4
    return [apply("tanh", x[1] + matmul(inner, narrow(weights, 1, 2 * units, units)) / 9) - inner / 4, inner]


def _recurrence(rows: Value, weights: Value, gain: Value, *firsts: Value) -> Value:
    row, *states = (Input(str(n), x.type.with_shape(x.shape[-2:]))() for n, x in enumerate((rows, *firsts)))
    history = traced(row, states, _two_phases(row, states, weights, gain), rows, firsts)
    assert history is not None
    return history


def _projected_lstm(rows: Value, recurrent: Value, projection: Value, gain: Value, *firsts: Value) -> Value:
    tanh = Activation.of(lambda x: apply("tanh", x))
    cell = LstmCell(
        recurrent=recurrent / 4,
        activations=[SIGMOID, tanh, tanh],
        gates="ifco",
        norms=dict.fromkeys("ifco", (gain, gain)),
        projection=projection / 4,
    )
    return recur(cell, rows, list(firsts))[0]


def recurrence_cases() -> Cases:
    for units, make in itertools.product((1, 7, 16, 67), (fixed, given)):
        operands = (
            given("t", "b", 2 * units),
            make(units, 3 * units),
            fixed(units),
            given("b", units),
            given("b", units),
        )
        yield (
            f"recurrence-of-{units}-{make.__name__}",
            case(_recurrence, *operands, sizes=over(t=[0, 1, 4], b=[0, 1, 3, 9])),
        )
    for units, size, samples in [(19, 5, 7), (5, 9, 2)]:
        weights = fixed(size, 4 * units), fixed(units, size), fixed(units)
        firsts = given(samples, size), given(samples, units)
        name = f"recurrence-of-{units}-normalized-and-projected-to-{size}"
        yield name, case(_projected_lstm, given("t", samples, 4 * units), *weights, *firsts, sizes=over(t=[1, 3]))


def _attention(query: Value, key: Value, value: Value, mask: Value) -> Value:
    batch, length, width = query.shape
    query, key, value = (transpose(reshape(x, (batch, length, 3, 8)), (0, 2, 1, 3)) for x in (query, key, value))
    scores = matmul(query, transpose(key, (0, 1, 3, 2))) / 4 + reshape(
        mask - reduce("maximum", mask, [1]), (batch, 1, 1, length)
    )
    return reshape(transpose(matmul(Softmax(3)(scores), value), (0, 2, 1, 3)), (batch, length, width))


FAMILIES = (product_cases, int4_cases, block_cases, recurrence_cases)
