"""Ensembles of decision trees. Every sample goes down every tree at once, a level at a time, by look-ups in tables."""

from __future__ import annotations

import math

import numpy as np

from dunnock.formats.onnx.converters.features import MACHINE_LEARNING
from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import BOOL, FLOAT64, INT64, Array
from dunnock.ir.values import Value, apply, cast, constant, where
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.functions.gathering import take_along
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import broadcast_to, reshape, unsqueeze
from dunnock.ops.primitives.reduction import Combiner, identity_of, reduce
from dunnock.ops.primitives.sources import Iota

_BELOW, _EQUAL, _ABOVE, _MISSING = range(4)
_TRUE_OUTCOMES = (
    (_BELOW, _EQUAL),
    (_BELOW,),
    (_EQUAL, _ABOVE),
    (_ABOVE,),
    (_EQUAL,),
    (_BELOW, _ABOVE, _MISSING),
    (_EQUAL,),
)
"""For each mode: <=, <, >=, >, ==, != and membership."""
_IS_TRUE = np.array([[outcome in outcomes for outcome in range(4)] for outcomes in _TRUE_OUTCOMES])
_MEMBERSHIP = 6
_AGGREGATES: dict[int, Combiner] = {0: "add", 1: "add", 2: "minimum", 3: "maximum"}
_AVERAGE, _SUM = 0, 1
_NONE, _SOFTMAX, _LOGISTIC = range(3)


def _column(node: Node, name: str, count: int, limit: Array | float) -> Array:
    """`count` numbers, from 0 to below `limit`."""
    numbers = np.array(node.tensor(name) if name == "nodes_modes" else node.integers(name), INT64)
    if numbers.shape != (count,) or not np.all((numbers >= 0) & (numbers < limit)):
        raise invalid(f"its {name} must be {count} numbers that are within range")
    return numbers


def _successors(node: Node, modes: Array, leaves: int) -> Array:
    """Where each outcome leads from each place. The leaves come after the branches, and lead to themselves."""
    count, sides = len(modes), []
    for side in ("true", "false"):
        is_leaf = _column(node, f"nodes_{side}leafs", count, 2)
        sides.append(_column(node, f"nodes_{side}nodeids", count, np.where(is_leaf, leaves, count)) + count * is_leaf)
    is_true = _IS_TRUE[modes]
    if node.has("nodes_missing_value_tracks_true"):
        is_true[:, _MISSING] |= _column(node, "nodes_missing_value_tracks_true", count, 2).astype(BOOL)
    ends = np.arange(count, count + leaves)[:, None].repeat(4, axis=1)
    return np.concatenate([np.where(is_true, sides[0][:, None], sides[1][:, None]), ends])


def _depth(successors: Array, roots: Array, branches: int) -> int:
    level = roots
    for depth in range(branches + 1):
        if np.all(level >= branches):
            return depth
        level = np.unique(successors[level])
    raise invalid("its branches form a circle")


def _equals(node: Node, modes: Array, splits: Array) -> Array:
    """A row for each branch of what counts as equal there, filled up with NaN."""
    places = np.flatnonzero(modes == _MEMBERSHIP)
    listed = node.tensor("membership_values").ravel() if node.has("membership_values") else splits[:0]
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)[:-1]
    if len(sets) != len(places):
        raise invalid(f"it has {len(places)} tests of membership, but {len(sets)} sets")
    rows = np.full((len(modes), max(map(len, sets), default=1)), math.nan)
    rows[:, 0] = splits
    for place, members in zip(places, sets):
        rows[place, : len(members)] = members
    return rows


def _leaves_reached(node: Node, x: Value, leaves: int) -> Value:
    """[sample, tree]"""
    splits = node.tensor("nodes_splits").ravel()
    count = len(splits)
    modes = _column(node, "nodes_modes", count, len(_IS_TRUE))
    roots = _column(node, "tree_roots", max(len(node.integers("tree_roots")), 1), count)
    successors = _successors(node, modes, leaves)
    features = constant(_column(node, "nodes_featureids", count, math.inf))
    thresholds, equals = constant(splits, x.dtype), constant(_equals(node, modes, splits), x.dtype)
    steps, places = constant(successors.ravel()), broadcast_to(constant(roots), (x.shape[0], len(roots)))
    for _ in range(_depth(successors, roots, count)):
        branch = where(places < count, places, int(roots[0]))
        value = take_along(x, Take(0)(features, branch), 1)
        matches = cast(apply("equal", Take(0)(equals, branch), unsqueeze(value, [2])), INT64)
        outcome = where(value < Take(0)(thresholds, branch), constant(_BELOW, INT64), _ABOVE)
        outcome = where(reshape(reduce("maximum", matches, [2]), value.shape) > 0, _EQUAL, outcome)
        places = Take(0)(steps, places * 4 + where(apply("equal", value, value), outcome, _MISSING))
    return places - count


@converts("TreeEnsemble", domain=MACHINE_LEARNING)
def _tree_ensemble(node: Node) -> Value:
    node.ignore("nodes_hitrates")
    given, weights, targets = node.floating(), node.tensor("leaf_weights").ravel(), node.positive("n_targets")
    aggregate, transform = node.integer("aggregate_function", _SUM), node.integer("post_transform", _NONE)
    if given.rank != 2 or aggregate not in _AGGREGATES:
        raise invalid(f"it needs a matrix and an aggregate_function from 0 to 3, but has {given.type} and {aggregate}")
    if transform not in (_NONE, _SOFTMAX, _LOGISTIC):
        raise unsupported(f"post_transform={transform}")
    x, function = widened(given), _AGGREGATES[aggregate]
    reached = unsqueeze(_leaves_reached(node, x, len(weights)), [2])
    target_ids = constant(_column(node, "leaf_targetids", len(weights), targets))
    is_aimed = apply("equal", Take(0)(target_ids, reached), Iota(targets)())
    votes = where(is_aimed, Take(0)(constant(weights, x.dtype), reached), identity_of(function, FLOAT64))
    scores = where(reduce("maximum", cast(is_aimed, INT64), [1]) > 0, reduce(function, votes, [1]), 0)
    scores = reshape(scores / reached.shape[1] if aggregate == _AVERAGE else scores, (x.shape[0], targets))
    if transform != _NONE:
        scores = Softmax(1)(scores) if transform == _SOFTMAX else apply("sigmoid", scores)
    return cast(scores, given.dtype)
