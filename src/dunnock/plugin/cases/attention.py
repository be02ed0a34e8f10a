"""Attention, as one operator and as exporters spell it out."""

from __future__ import annotations

from functools import partial

import numpy as np

from dunnock.ir.values import Value, apply, where
from dunnock.ops.composites.attention import attention, causal_mask
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import broadcast_to, move_axis, reshape, transpose, unsqueeze
from dunnock.plugin.cases.edges import over
from dunnock.plugin.cases.harness import Cases, case, given


def operator_cases() -> Cases:
    def grouped(q: Value, k: Value, v: Value, bias: Value, gate: Value) -> Value:
        masks = [bias, causal_mask(q.shape[2], k.shape[2], 2)]
        return attention(q, k, v, scale=0.3, soft_cap=2, masks=masks, group_size=3) * gate

    heads = given("b", 6, "q", 19), given("b", 2, "k", 19), given("b", 2, "k", 8)
    sizes = over(b=[2], q=[0, 1, 43, 85], k=[1, 17])
    yield "attention-grouped-capped-and-causal", case(grouped, *heads, given(6, 1, "k"), given("q", 8), sizes=sizes)
    yield (
        "attention-grouped-of-fixed-sizes",
        case(partial(attention, scale=0.3, group_size=2), given(1, 4, 9, 16), given(1, 2, 96, 16), given(1, 2, 96, 96)),
    )

    def masked(q: Value, k: Value, v: Value, mask: Value) -> Value:
        return attention(q, k, v, scale=1, masks=[mask], zeroes_masked_rows=True)

    operands = given(21, 5), given("k", 5), given("k", 3), given(21, "k", dtype=bool)
    yield "attention-of-matrices-with-masked-rows", case(masked, *operands, sizes=over(k=[0, 1, 2, 33]))


def spelled_cases() -> Cases:
    """Attention as exporters spell it out in primitives, which a pass must find or leave right."""

    def attend(q: Value, k: Value, v: Value, mask: Value) -> Value:
        scores = matmul(transpose(q, (0, 2, 1, 3)), transpose(k, (0, 2, 3, 1))) * 0.3 + mask
        return transpose(matmul(Softmax(3)(scores), transpose(v, (0, 2, 1, 3))), (0, 2, 1, 3))

    operands = given("b", "q", 3, 19), given("b", "k", 3, 19), given("b", "k", 1, 8), given("b", 1, "q", "k")
    sizes = over(b=[2], q=[0, 1, 7, 129, 259], k=[1, 17, 70])
    yield "attention-in-blocks-with-shared-values", case(attend, *operands, sizes=sizes)

    def repeated(x: Value) -> Value:
        batch, heads, *matrix = x.shape
        return reshape(broadcast_to(unsqueeze(x, [2]), (batch, heads, 2, *matrix)), (batch, 2 * heads, *matrix))

    def as_pytorch_has_it(q: Value, k: Value, v: Value, mask: Value) -> Value:
        weights = Softmax(3)(matmul(q * 0.6, move_axis(repeated(k), 3, 2) * 0.6) + mask)
        return matmul(where(apply("equal", weights, weights), weights, 0), repeated(v))

    operands = given(2, 4, 5, 7), given(2, 2, "k", 7), given(2, 2, "k", 3), given(5, "m", values=(0, -np.inf))
    sizes = [{"k": 2, "m": 2}, {"k": 19, "m": 19}, {"k": 3, "m": 1}]
    yield "attention-with-repeated-heads-and-a-guard", case(as_pytorch_has_it, *operands, sizes=sizes)

    def through_reshapes(q: Value, k: Value, v: Value, mask: Value) -> Value:
        scores = matmul(q, k) * 0.3
        by_head = reshape(scores, (2, 6, 5, scores.shape[2])) + mask
        return matmul(Softmax(2)(reshape(by_head, scores.shape)), v)

    for name, (matrices, rows) in {"merged": (12, 5), "grouped": (4, 15)}.items():
        operands = given(matrices, rows, 7), given(matrices, 7, "k"), given(matrices, "k", 3), given(2, 6, 5, "k")
        yield f"attention-with-{name}-heads-reshaped", case(through_reshapes, *operands, sizes=over(k=[1, 18]))


FAMILIES = (operator_cases, spelled_cases)
