"""Pairwise coupling: the second method of Wu, Lin and Weng (2004), by which an SVM gives probabilities."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir.rules import Checker, check_kind
from dunnock.ir.types import Array, TensorType
from dunnock.ir.values import Primitive

_MOST_SWEEPS = 100
_TOLERANCE = 0.005
"""LIBSVM stops here, short of the minimum, and its results are what users know."""


@dataclass(frozen=True)
class CoupleProbabilities(Primitive):
    """From the probability that the first of each pair of classes beats the second, to that of each class."""

    classes: int

    def infer(self, check: Checker, pairs: TensorType) -> TensorType:
        check_kind("f", input=pairs)
        return pairs.with_shape((pairs.shape[0], self.classes))

    def evaluate(self, pairs: Array) -> Array:
        count, (firsts, seconds) = self.classes, np.triu_indices(self.classes, 1)
        wins = np.zeros((len(pairs), count, count))
        wins[:, firsts, seconds], wins[:, seconds, firsts] = pairs, 1 - pairs
        form = np.eye(count) * (wins**2).sum(1, keepdims=True) - wins * wins.transpose(0, 2, 1)
        shares = np.full((len(pairs), count), 1 / count)

        def slopes() -> Array:
            products = np.einsum("nij,nj->ni", form, shares)
            return np.asarray(products - (products * shares).sum(1, keepdims=True))

        for _ in range(_MOST_SWEEPS):
            if not (is_open := np.abs(slopes()).max(1) >= _TOLERANCE / count).any():
                break
            for each in range(count):
                shares[:, each] -= is_open * slopes()[:, each] / form[:, each, each]
                shares /= shares.sum(1, keepdims=True)
        return shares.astype(pairs.dtype)
