"""Ensembles of decision trees. Every sample goes down every tree at once, a level at a time, by look-ups in tables."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dunnock.formats.onnx.converters.features import MACHINE_LEARNING
from dunnock.formats.onnx.converters.predictions import TRANSFORMS, transformed
from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.limits import check_shape
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import BOOL, FLOAT64, INT64, Array
from dunnock.ir.values import Value, apply, cast, constant, where
from dunnock.ops.functions.gathering import take_along
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import broadcast_to, reshape, unsqueeze
from dunnock.ops.primitives.reduction import Combiner, identity_of, reduce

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
AGGREGATES: dict[str, Combiner] = {"AVERAGE": "add", "SUM": "add", "MIN": "minimum", "MAX": "maximum"}


def _column(node: Node, name: str, count: int, limit: Array | float) -> Array:
    """`count` numbers, from 0 to below `limit`."""
    numbers = np.array(node.tensor(name) if name == "nodes_modes" else node.integers(name), INT64)
    if numbers.shape != (count,) or not np.all((numbers >= 0) & (numbers < limit)):
        raise invalid(f"its {name} must be {count} numbers that are within range")
    return numbers


@dataclass(frozen=True)
class Forest:
    """A row for each branch. A place is the number of a branch, or past those, of a leaf."""

    roots: Array
    features: Array
    modes: Array
    equals: Array
    """What counts as equal, filled up with NaN. The first is the threshold."""
    sides: Array
    """The places that true and false lead to."""
    missing_is_true: Array
    leaves: int


def _successors(forest: Forest) -> Array:
    """Where each outcome leads from each place. The leaves lead to themselves."""
    is_true, count = _IS_TRUE[forest.modes], len(forest.modes)
    is_true[:, _MISSING] |= forest.missing_is_true.astype(BOOL)
    ends = np.arange(count, count + forest.leaves)[:, None].repeat(4, axis=1)
    return np.concatenate([np.where(is_true, forest.sides[:, :1], forest.sides[:, 1:]), ends])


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


def leaves_reached(forest: Forest, x: Value) -> Value:
    """[sample, tree]"""
    count, successors = len(forest.modes), _successors(forest)
    features, thresholds = constant(forest.features), constant(forest.equals[:, 0], x.dtype)
    steps, places = constant(successors.ravel()), broadcast_to(constant(forest.roots), (x.shape[0], len(forest.roots)))
    for _ in range(_depth(successors, forest.roots, count)):
        branch = where(places < count, places, int(forest.roots.min()))
        value, threshold = take_along(x, Take(0)(features, branch), 1), Take(0)(thresholds, branch)
        if forest.equals.shape[1] == 1:
            is_equal = apply("equal", value, threshold)
        else:
            matches = apply("equal", Take(0)(constant(forest.equals, x.dtype), branch), unsqueeze(value, [2]))
            is_equal = reshape(reduce("maximum", cast(matches, INT64), [2]), value.shape) > 0
        outcome = where(is_equal, _EQUAL, where(value < threshold, constant(_BELOW, INT64), _ABOVE))
        places = Take(0)(steps, places * 4 + where(apply("equal", value, value), outcome, _MISSING))
    return places - count


def tallied(reached: Value, votes: Array, aggregate: str) -> Value:
    """[sample, target], from `votes` by leaf and target. NaN there is no vote, and a target without any is 0."""
    function = AGGREGATES[aggregate]
    blank = 0 if function == "add" else identity_of(function, FLOAT64)
    cast_votes = Take(0)(constant(np.where(np.isnan(votes), blank, votes).astype(votes.dtype)), reached)
    scores = reshape(reduce(function, cast_votes, [1]), (reached.shape[0], votes.shape[1]))
    if function != "add":
        return where(apply("equal", scores, blank), 0, scores)
    return scores / reached.shape[1] if aggregate == "AVERAGE" else scores


def _forest(node: Node, leaves: int) -> Forest:
    splits = node.tensor("nodes_splits").ravel()
    count, sides = len(splits), []
    modes = _column(node, "nodes_modes", count, len(_IS_TRUE))
    for side in ("true", "false"):
        is_leaf = _column(node, f"nodes_{side}leafs", count, 2)
        sides.append(_column(node, f"nodes_{side}nodeids", count, np.where(is_leaf, leaves, count)) + count * is_leaf)
    missing = "nodes_missing_value_tracks_true"
    return Forest(
        roots=_column(node, "tree_roots", max(len(node.integers("tree_roots")), 1), count),
        features=_column(node, "nodes_featureids", count, math.inf),
        modes=modes,
        equals=_equals(node, modes, splits),
        sides=np.stack(sides, 1),
        missing_is_true=_column(node, missing, count, 2) if node.has(missing) else np.zeros(count),
        leaves=leaves,
    )


@converts("TreeEnsemble", domain=MACHINE_LEARNING)
def _tree_ensemble(node: Node) -> Value:
    node.ignore("nodes_hitrates")
    given, weights, targets = node.floating(), node.tensor("leaf_weights").ravel(), node.positive("n_targets")
    aggregate, transform = node.integer("aggregate_function", 1), node.integer("post_transform", 0)
    if given.rank != 2 or not 0 <= aggregate < len(AGGREGATES):
        raise invalid(f"it needs a matrix and an aggregate_function from 0 to 3, but has {given.type} and {aggregate}")
    if not 0 <= transform < len(TRANSFORMS):
        raise unsupported(f"post_transform={transform}")
    x = widened(given)
    check_shape((len(weights), targets))
    votes = np.full((len(weights), targets), math.nan, x.dtype)
    votes[np.arange(len(weights)), _column(node, "leaf_targetids", len(weights), targets)] = weights
    scores = tallied(leaves_reached(_forest(node, len(weights)), x), votes, list(AGGREGATES)[aggregate])
    return cast(transformed(scores, TRANSFORMS[transform]), given.dtype)
