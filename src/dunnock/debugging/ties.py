"""Keeps two sound runs of a quantised model in step.

A float's last bit decides a rounding that falls near a tie. One integer that goes the other way tips many in the next
layer, and a few layers on the runs are as far apart as either is from the float model.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dunnock.api.model import Model, module_of
from dunnock.debugging.debug_taps import run_with_taps, seen_as_integers
from dunnock.debugging.pairing import varying_nodes
from dunnock.ir.graph import copied
from dunnock.ir.types import INT64, Array
from dunnock.ir.values import Value, apply, cast, constant, where
from dunnock.ops.composites.quantization import Quantize, Saturate
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.reduction import reduce_all

_MOST_TIES = 0.01


def _roundings(model: Model) -> dict[str, Value]:
    source = module_of(model)
    nodes = varying_nodes(source.graph) if source.is_whole else {}
    return {f"(rounding {place})": node for node, place in nodes.items() if isinstance(node.op, Quantize | Saturate)}


def has_roundings(model: Model) -> bool:
    return bool(_roundings(model))


def following_ties(
    model: Model, inputs: Mapping[str, Any], options: Mapping[str, Any], tensors: Mapping[str, Value]
) -> tuple[Model, dict[str, Value]]:
    """A model that rounds ties as this one does under `options`, for these inputs; and `tensors` as they are in it."""
    if not (roundings := _roundings(model)):
        return model, dict(tensors)
    source = module_of(model)
    seen: dict[str, Array] = {}
    run_with_taps(model, inputs, options, roundings, seen.__setitem__, as_stored=True)
    leads = {node: seen[name] for name, node in roundings.items() if name in seen}
    copies = copied(source.graph.nodes, rule=lambda node, own: _following(own, leads[node]) if node in leads else None)
    graph = source.graph.with_ends(copies)
    copies |= {real: copies[integers] for real, integers in seen_as_integers(source.graph).items()}
    return Model(replace(source, graph=graph)), {name: copies[x] for name, x in tensors.items() if x in copies}


def _following(own: Value, lead: Array) -> Value:
    """`lead`, if it differs from `own` by single steps in a few elements, and otherwise `own`."""
    other = reshape(constant(lead, own.dtype), own.shape)
    steps = apply("abs", cast(other, INT64) - cast(own, INT64))
    is_single = reduce_all("maximum", steps) < 2
    is_rare = apply("less_equal", reduce_all("add", steps), 1 + int(_MOST_TIES * lead.size))
    chosen = where(apply("and", is_single, is_rare), other, own)
    return Value(chosen.op, chosen.inputs, own.type, chosen.requirements)
