"""The tree ensembles that scikit-learn, XGBoost and LightGBM export, which list each node by its tree and its id."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dunnock.formats.onnx.converters.features import MACHINE_LEARNING
from dunnock.formats.onnx.converters.predictions import (
    TRANSFORMS,
    best,
    both_classes,
    class_labels,
    floats,
    labelled,
    regressed,
    samples,
    transformed,
)
from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.converters.trees import Forest, leaves_reached, tallied
from dunnock.formats.onnx.node import Node
from dunnock.ir.limits import check_shape
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import FLOAT32, FLOAT64, INT64, Array
from dunnock.ir.values import Value, cast, constant, where
from dunnock.ops.primitives.movement import narrow

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "LEAF")


class _Listing:
    def __init__(self, node: Node) -> None:
        node.ignore("nodes_hitrates", "nodes_hitrates_as_tensor")
        self._node, names = node, node.texts("nodes_modes")
        if unknown := set(names).difference(_MODES):
            raise invalid(f"it has the unknown mode {min(unknown)!r}")
        self._modes = np.array(list(map(_MODES.index, names)), INT64)
        self._is_leaf = self._modes == _MODES.index("LEAF")
        self._trees = self._column("nodes_treeids")
        self.branches = int((~self._is_leaf).sum())
        self._places = np.argsort(np.argsort(self._is_leaf, kind="stable"))
        keys = zip(self._trees.tolist(), self._column("nodes_nodeids").tolist())
        self._by_id = dict(zip(keys, self._places.tolist()))
        if not 0 < len(self._by_id) == len(names):
            raise invalid("it has no nodes, or two with one id")

    def _column(self, name: str, default: Sequence[int] | None = None) -> Array:
        numbers = (
            floats(self._node, name) if name == "nodes_values" else np.array(self._node.integers(name, default), INT64)
        )
        if default is not None and not numbers.size:
            return np.zeros_like(self._modes)
        if numbers.size != self._modes.size:
            raise invalid(f"it has {numbers.size} {name} for {self._modes.size} nodes")
        return numbers

    def places(self, trees: Sequence[int], ids: Sequence[int]) -> Array:
        try:
            return np.array([self._by_id[key] for key in zip(trees, ids, strict=True)], INT64)
        except (KeyError, ValueError):
            raise invalid("it refers to a node that its tree does not have") from None

    def forest(self) -> Forest:
        """A tree's first node is its root."""
        chosen = ~self._is_leaf
        trees, features = self._trees[chosen].tolist(), self._column("nodes_featureids")[chosen]
        if features.min(initial=0) < 0:
            raise invalid("its nodes_featureids must not be negative")
        sides = [
            self.places(trees, self._column(f"nodes_{side}nodeids")[chosen].tolist()) for side in ("true", "false")
        ]
        return Forest(
            roots=self._places[np.unique(self._trees, return_index=True)[1]],
            features=features,
            modes=self._modes[chosen],
            equals=self._column("nodes_values")[chosen, None],
            sides=np.stack(sides, 1),
            missing_is_true=self._column("nodes_missing_value_tracks_true", ())[chosen],
            leaves=len(self._modes) - self.branches,
        )


def _votes(node: Node, role: str, targets: int) -> tuple[Value, Array]:
    """The leaf that each sample reaches in each tree, and each leaf's vote for each target, or NaN."""
    x, listing = samples(node, FLOAT64 if node.input().dtype == FLOAT64 else FLOAT32), _Listing(node)
    forest = listing.forest()
    leaves = listing.places(node.integers(f"{role}_treeids"), node.integers(f"{role}_nodeids")) - listing.branches
    ids, weights = np.array(node.integers(f"{role}_ids"), INT64), floats(node, f"{role}_weights")
    if not len(leaves) == len(ids) == len(weights) or not np.all((ids >= 0) & (ids < targets)):
        raise invalid(f"its {role}_ids must be from 0 to {targets - 1}, one for each weight")
    check_shape((forest.leaves, targets))
    places = leaves[leaves >= 0], ids[leaves >= 0]  # Old converters gave weights to branches too.
    votes = np.full((forest.leaves, targets), math.nan, x.dtype)
    votes[places] = 0
    np.add.at(votes, places, weights[leaves >= 0])
    return leaves_reached(forest, x), votes


def _base(node: Node, counts: Sequence[int]) -> Array:
    if (base := floats(node, "base_values")).size not in (0, *counts):
        raise invalid(f"it has {base.size} base_values, where it needs {counts[-1]}")
    return base


@converts("TreeEnsembleRegressor", domain=MACHINE_LEARNING)
def _regressor(node: Node) -> Value:
    targets, aggregate = node.positive("n_targets"), node.choice("aggregate_function", ("SUM", "AVERAGE", "MIN", "MAX"))
    scores, base = tallied(*_votes(node, "target", targets), aggregate), _base(node, [targets])
    scores = scores + constant(base, scores.dtype) if base.size else scores
    return cast(regressed(scores, node.choice("post_transform", TRANSFORMS)), FLOAT32)


def _from_one_score(score: Value, votes: Array, transform: str) -> tuple[Value, Value]:
    """It is the second class's probability if no vote is negative, and otherwise its margin."""
    if transform not in ("NONE", "LOGISTIC"):
        raise unsupported(f"post_transform={transform!r} of one score for two classes")
    if transform == "NONE" and not np.any(votes < 0):
        return score > 0.5, both_classes(1 - score, score)
    return score > 0, transformed(both_classes(-score, score), transform)


@converts("TreeEnsembleClassifier", domain=MACHINE_LEARNING)
def _classifier(node: Node) -> list[Value]:
    labels, transform = class_labels(node, "classlabels_int64s"), node.choice("post_transform", TRANSFORMS)
    reached, votes = _votes(node, "class", len(labels))
    scores, voted_for = tallied(reached, votes, "SUM"), np.flatnonzero(~np.isnan(votes).all(0))
    if len(labels) == 2 and len(voted_for) == 1:
        base = _base(node, [1, 2])
        if voted_for[0] or base.size == 2:
            raise unsupported("one score for two classes, other than with the class id 0 and one base value")
        places, scores = _from_one_score(narrow(scores, 1, 0, 1) + float(base.sum()), votes, transform)
        return [labelled(labels, places), cast(scores, FLOAT32)]
    if (base := _base(node, [len(labels)])).size:
        ranked = scores = scores + constant(base, scores.dtype)
    else:  # A class that no leaf has voted for cannot win.
        ranked = where(tallied(reached, (~np.isnan(votes)).astype(FLOAT32), "SUM") > 0, scores, -math.inf)
    return [labelled(labels, best(ranked)), cast(transformed(scores, transform), FLOAT32)]
