"""Operators that draw random numbers."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Literal

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.formats.onnx.tensors import dtype_of
from dunnock.ir.dims import Dim
from dunnock.ir.rules import check_kind, invalid
from dunnock.ir.types import BOOL, FLOAT32, FLOAT64, INT32, DType, TensorType, kind_of
from dunnock.ir.values import Value, apply, cast, constant, scalar_of, where
from dunnock.ops.composites.cumulative import Accumulate
from dunnock.ops.composites.dropout import Dropout
from dunnock.ops.composites.randomness import Random
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.movement import broadcast_to, narrow, reshape, unsqueeze
from dunnock.ops.primitives.reduction import reduce

_EXACT_IN_FLOAT32 = 2**24


def _draw(node: Node, distribution: Literal["uniform", "normal"], shape: Sequence[Dim], dtype: DType) -> Value:
    if not node.has("seed"):
        return Random(distribution, tuple(shape), dtype, salt=node.salt())(node.run_number())
    # A float32, so that a saved file holds it exactly and draws the same numbers.
    seed = float(FLOAT32.type(node.integer("seed") if node.operator == "Dropout" else node.number("seed")))
    # The node's place, less the part that changes from load to load, keeps the turns of a loop apart.
    if len(place := node._context.place[1:]) > 1:
        seed = float(hash((*struct.pack("d", seed), *place)) % _EXACT_IN_FLOAT32)
    return Random(distribution, tuple(shape), dtype, seed)(node.run_number())


def _result_type(node: Node, default: DType) -> DType:
    return dtype_of(node.integer("dtype"), "its result") if node.has("dtype") else default


@converts("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def _random(node: Node) -> Value:
    like = node.input().type if node.operator.endswith("Like") else TensorType(FLOAT32, node.integers("shape"))
    dtype = _result_type(node, like.dtype)
    working = widened(constant(0, dtype)).type
    check_kind("f", result=working)
    if "Normal" in node.operator:
        drawn = _draw(node, "normal", like.shape, working.dtype)
        return cast(drawn * node.number("scale", 1) + node.number("mean", 0), dtype)
    low, high = node.number("low", 0), node.number("high", 1)
    return cast(_draw(node, "uniform", like.shape, working.dtype) * (high - low) + low, dtype)


def _happens(node: Node, chance: Value, shape: Sequence[Dim]) -> Value:
    chance = widened(chance)
    return _draw(node, "uniform", shape, chance.dtype) < chance


@converts("Bernoulli")
def _bernoulli(node: Node) -> Value:
    x = node.floating()
    return cast(_happens(node, x, x.shape), _result_type(node, x.dtype))


@converts("Multinomial")
def _multinomial(node: Node) -> Value:
    logits, samples = cast(node.floating(), FLOAT64), node.positive("sample_size", 1)
    if logits.rank != 2:
        raise invalid(f"its input must be a matrix, but is {node.input().type}")
    batch, classes = logits.shape
    totals = unsqueeze(Accumulate("add", 1)(apply("exp", logits - reduce("maximum", logits, [1]))), [1])
    drawn = _draw(node, "uniform", (batch, samples, 1), FLOAT64) * narrow(totals, 2, classes - 1, 1)
    passed = reduce("add", cast(apply("less_equal", totals, drawn), INT32), [2])
    return cast(reshape(passed, (batch, samples)), _result_type(node, INT32))


@converts("Dropout")
def _dropout(node: Node) -> list[Value]:
    node.ignore("ratio", "seed")
    x, given = node.input(), node.optional(1)
    if node.optional(2) is None or not node.scalar(2, "training_mode", "b", fixed=True):
        rate = node.number("ratio", 0.5) if given is None else scalar_of(given)
        # It acts only in a trainer, and must not stop a model from running.
        acts = rate is not None and 0 < rate < 1 and kind_of(x.dtype) == "f"
        kept = Dropout(rate, node.output_names[0])(x) if acts else x
        return [kept, broadcast_to(constant(1, BOOL if node.opset >= 10 else x.dtype), x.shape)]
    wide = widened(node.floating())
    ratio = constant(0.5, wide.dtype) if given is None else cast(reshape(given, ()), wide.dtype)
    is_kept = apply("not", _happens(node, ratio, x.shape))
    return [cast(wide * where(is_kept, 1 / (1 - ratio), 0), x.dtype), is_kept]
