"""Fused attention. A work-item takes one query through all the keys, so no matrix of scores is stored."""

from __future__ import annotations

import math

from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.views import View
from dunnock.backends.opencl import vectors
from dunnock.backends.opencl.expressions import Term, literal, multiply_add
from dunnock.backends.opencl.source import Source
from dunnock.backends.opencl.steps import Steps
from dunnock.ir import dims
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Value, data_of
from dunnock.ops.composites.attention import Attention
from dunnock.ops.composites.fused import result_type

_LARGEST_HEAD = 128
"""A query and its result are held in registers."""
_COST_OF_A_TERM = 8


def attention_refusal(op: Attention, node: Value) -> str | None:
    query, key, value, *operands = node.inputs
    if data_of(key) is not None or data_of(value) is not None:
        return "constant keys and values are packed ahead, for plain products"
    if not all(isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= _LARGEST_HEAD for x in (query, value)):
        return f"its fused attention is for fixed heads of up to {_LARGEST_HEAD}"
    types = [FLOAT32, *(x.dtype for x in operands)]
    if {query.dtype, result_type(op.score_formula, types), result_type(op.weight_formula, types)} != {FLOAT32}:
        return "its fused attention is for float32"
    return None if all(dtype == FLOAT32 or dtype.kind in "biu" for dtype in types) else "its masks are of a rare type"


def add_attention(steps: Steps, op: Attention, inputs: list[View], epilogue: Epilogue) -> None:
    """One pass finds the softmax's peak and sum. The second makes each score again, and weighs the values."""
    *batch, rows, _ = epilogue.result.shape
    shared = (*batch[:-1], batch[-1] // op.group_size) if op.group_size > 1 else batch
    query = inputs[0].broadcast((*batch, rows, inputs[0].shape[-1]))
    key, value = (x.broadcast((*shared, *x.shape[-2:])) for x in inputs[1:3])
    length = key.shape[-2]
    operands = [x.broadcast((*batch, rows, length)) for x in inputs[3:]]

    def cuts(view: View) -> tuple[int, range]:
        size = view.shape[-1]
        assert isinstance(size, int)
        return (lanes := vectors.lanes_for(size)), range(0, size, lanes)

    def write(k: Source, _: object) -> None:
        row, split = k.each(dims.product((*batch, rows))), len(batch) + 1
        head = k.index(f"{row} / max({k.n(rows * op.group_size)}, 1)")
        lanes, starts = cuts(query)
        asked = [k.hold(k.at(query, row, str(at), split, lanes)) for at in starts]

        def of_key(view: View, place: str, at: int, lanes: int) -> Term:
            offset = f"{k.offset(view.axes(0, -2), head)} + {k.dot([place, str(at)], view.strides[-2:])}"
            return k.load(view, offset, lanes, view.strides[-1])

        def score(place: str) -> tuple[Term, list[Term]]:
            sums = k.hold(vectors.spread(literal(0, FLOAT32), lanes))
            for part, at in zip(asked, starts):
                k.do(f"{sums} = {multiply_add(part, of_key(key, place, at, lanes), sums)};")
            product = Term(" + ".join(str(vectors.lane(sums, n)) for n in range(lanes)), FLOAT32)
            masks = [k.hold(k.at(view, row, place, split)) for view in operands]
            return k.formula(op.score_formula, [product, *masks]), masks

        peak, total = k.hold(literal(-math.inf, FLOAT32)), k.hold(literal(0, FLOAT32))
        with k.loop(length) as place:
            found = score(place)[0]
            k.do(f"if ({found} > {peak}) {{ {total} *= exp({peak} - {found}); {peak} = {found}; }}")
            k.do(f"if ({found} != -INFINITY) {total} += exp({found} - {peak});")
        width, columns = cuts(value)
        results = [k.hold(vectors.spread(literal(0, FLOAT32), width)) for _ in columns]
        with k.loop(length) as place:
            found, masks = score(place)
            weight = k.formula(op.weight_formula, [Term(f"exp({found} - {peak}) / {total}", FLOAT32), *masks])
            for result, at in zip(results, columns):
                k.do(f"{result} = {multiply_add(weight, of_key(value, place, at, width), result)};")
        for result, at in zip(results, columns):
            k.write(epilogue, [result], row, str(at), split, width)

    steps.add("attention", write, depth=length * _COST_OF_A_TERM)
